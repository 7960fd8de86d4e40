"""`starloom models`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from starloom.cli import lineages
from starloom.cli.following import finish
from starloom.cli.options import Cursor, FormatText, Limit, ModelName, Reference, Samples, Workers, format_of
from starloom.cli.output import AsJson, group, show, show_page, show_records
from starloom.client import Client
from starloom.errors import NotFoundError
from starloom.spec import locations
from starloom.spec.api import VersionView
from starloom.spec.resources import Resources
from starloom.spec.supervised import SupervisedSpec
from starloom.spec.work import Evaluate, Export

app, by_default = group("List, inspect, evaluate, publish, pin and export model versions, and mend lineages.")

app.add_typer(lineages.app)


@by_default
def list_versions(
    name: Annotated[str | None, typer.Argument()] = None,
    limit: Limit = 50,
    cursor: Cursor = None,
    as_json: AsJson = False,
) -> None:
    """List versions, the newest first."""
    versions = Client().versions(name, limit=limit, cursor=cursor)
    rows = ((v.model, _status(v), _headline(v), v.samples, v.parent, v.created) for v in versions)
    show_page(
        "models", versions, as_json, (["model", "status", "metric", "samples", "parent", "created"], rows)
    )


@app.command()
def served(name: Annotated[str | None, typer.Argument()] = None, as_json: AsJson = False) -> None:
    """Show each model's served version, how fresh it is, and how many intervals are stale."""
    show_records("models", [Client().model(name)] if name else Client().models(), as_json)


@app.command("show")
def show_version(model: Reference, as_json: AsJson = False) -> None:
    """Show a version, and the exact files that it saw."""
    client = Client()
    version = client.version(model)
    snapshots = {"files": version.train, "validation_files": version.validation}
    files: dict[str, list[str]] = {}
    for name, snapshot_id in snapshots.items():
        with suppress(NotFoundError):  # a dataset's files are listed only to those who may read it
            files |= {name: [file.url for file in client.snapshot(snapshot_id).files]} if snapshot_id else {}
    fields = (
        version.model_dump(mode="json")
        if as_json
        else version.model_dump(exclude={"spec", "train", "validation"})
    )
    show(fields | files, as_json)


@app.command()
def evaluate(
    model: Reference,
    samples: Samples,
    workers: Workers = 1,
    format_text: FormatText = None,
    as_json: AsJson = False,
) -> None:
    """Measure a version on labelled rows."""
    client = Client()
    pinned = client.pin(samples, whole=isinstance(client.version(model).spec, SupervisedSpec))
    work = Evaluate(model=model, samples=pinned, format=format_of(format_text))
    finish(client, client.start(work, Resources(workers=workers)), as_json=as_json)


@app.command()
def publish(model: Reference, as_json: AsJson = False) -> None:
    """Publish a version, without a gate."""
    _show_status(Client().publish(model).version, as_json)


@app.command()
def pin(model: Reference, as_json: AsJson = False) -> None:
    """Serve this version, whatever is published later."""
    _show_status(Client().pin_version(model), as_json)


@app.command()
def rollback(name: ModelName, as_json: AsJson = False) -> None:
    """Pin the published version before the one that is served."""
    _show_status(Client().roll_back(name), as_json)


@app.command()
def unpin(name: ModelName, as_json: AsJson = False) -> None:
    """Serve the published version with the newest data again."""
    _show_status(Client().unpin(name), as_json)


@app.command()
def export(
    model: Reference,
    destination: str,
    portable: Annotated[
        bool,
        typer.Option(
            "--portable", help="For use without Starloom: a SavedModel and tables, or a .keras file."
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write a version's whole checkpoint to DESTINATION/NAME/NUMBER, checking every hash."""
    client, folder = Client(), locations.resolve_output(destination, Path())
    work = Export(model=model, destination=folder, layout="portable" if portable else "checkpoint")
    finish(client, client.start(work), as_json=as_json)


def _headline(version: VersionView) -> str | None:
    known = ((name, value) for name, value in version.metrics.items() if value is not None)
    return next((f"{name} {value:.4f}" for name, value in known), None)


def _show_status(version: VersionView, as_json: bool) -> None:
    show({"model": version.model, "status": _status(version)}, as_json)


def _status(version: VersionView) -> str:
    return (
        f"{version.status}, {version.lineage}" if version.lineage in ("stale", "replaced") else version.status
    )
