"""The commands of `starloom models` for a batch online model's lineage."""

from typing import Annotated

import typer

from starloom.cli.following import watch
from starloom.cli.options import Cursor, Detach, Limit, ModelName, Reference
from starloom.cli.output import AsJson, err, show, show_page, show_record
from starloom.client import Client
from starloom.errors import StarloomError

app = typer.Typer()

_TIME = "With its zone, such as 2026-01-31T08:00+08:00."


@app.command()
def lineage(name: ModelName, limit: Limit = 50, cursor: Cursor = None, as_json: AsJson = False) -> None:
    """List a lineage's intervals and their versions, the latest first."""
    show_page("lineage", Client().lineages.links(name, limit=limit, cursor=cursor), as_json)


@app.command()
def skip(
    name: ModelName,
    start: Annotated[str, typer.Argument(help=_TIME)],
    end: str,
    replace: Annotated[bool, typer.Option("--replace", help="Even if it has been trained on.")] = False,
    as_json: AsJson = False,
) -> None:
    """Let a lineage go on without an interval."""
    link = Client().lineages.skip(name, start, end, replace=replace)
    if link.kind != "skipped":
        raise StarloomError(f"That interval has a version, {link.model}. To drop it, add --replace.")
    show_record(link, as_json)


@app.command()
def rebase(
    name: ModelName,
    base: Reference,
    data_end: Annotated[str | None, typer.Option(help=f"When its data ends. {_TIME}")] = None,
    as_json: AsJson = False,
) -> None:
    """Let a lineage go on from an offline version. Later versions are stale until they are rebuilt."""
    show_record(Client().lineages.rebase(name, base, data_end), as_json)


@app.command()
def rebuild(name: ModelName, detach: Detach = False, as_json: AsJson = False) -> None:
    """Train each stale interval again, in order, on the files that it saw. Ctrl-C leaves the jobs running."""
    client = Client()
    jobs = client.lineages.rebuild(name)
    if not jobs:
        err.print("Nothing is stale.")
    ended = []
    for job in () if detach else jobs:
        ended.append(job := watch(client, job.id))
        if job.failure:
            raise StarloomError(job.why_ended)
    show({"jobs": [job.id for job in jobs], "models": [job.model for job in ended]}, as_json)
