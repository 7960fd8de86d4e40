"""The `starloom` command, and its commands that have no subcommands."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from starloom import __version__
from starloom.cli import (
    api,
    cluster,
    data,
    datasets,
    demo,
    doctor,
    drive,
    horovod_build,
    jobs,
    models,
    serve,
    server,
    spaces,
    streams,
    up,
    users,
)
from starloom.cli.following import finish
from starloom.cli.options import Detach, FormatText, Reference, Samples, Workers, format_of
from starloom.cli.output import AsJson, err
from starloom.client import Client
from starloom.errors import SpecError, StarloomError
from starloom.spec import locations
from starloom.spec.command import CommandSpec
from starloom.spec.loading import load_any
from starloom.spec.resources import Resources
from starloom.spec.work import Predict

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def starloom(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    space: Annotated[
        str | None, typer.Option(help="The space to work in, in place of $STARLOOM_SPACE.")
    ] = None,
) -> None:
    """Train feed and supervised models on Horovod workers, from Airflow or from here."""
    if space:
        os.environ["STARLOOM_SPACE"] = space


@app.command()
def train(
    spec: Annotated[Path, typer.Argument(help="A YAML file.")],
    range_test: Annotated[
        bool, typer.Option("--range-test", help="Look for a learning rate, and make no version.")
    ] = False,
    key: Annotated[
        str | None, typer.Option(help="Asking again with the same one gives the same job.")
    ] = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Train a new version of a feed or supervised model, or run a spec's command."""
    client, loaded = Client(), load_any(spec)
    if range_test:
        if isinstance(loaded.spec, CommandSpec):
            raise SpecError("--range-test: a command sets its own learning rate.")
        training = loaded.spec.training.model_copy(update={"range_test": True})
        loaded = replace(loaded, spec=loaded.spec.model_copy(update={"training": training}))
    finish(client, client.train(loaded, key=key), as_json=as_json, detach=detach)


@app.command()
def predict(
    model: Reference,
    samples: Samples,
    output: Annotated[str, typer.Option("--output", "-o", help="The Parquet file to write.")],
    keep: Annotated[list[str] | None, typer.Option(help="Columns to copy. Repeat it, or use commas.")] = None,
    workers: Workers = 1,
    format_text: FormatText = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Score rows, in the order of the input."""
    client = Client()
    columns = [name.strip() for names in keep or [] for name in names.split(",")]
    work = Predict(
        model=model,
        samples=client.pin(samples),
        output=locations.resolve_output(output, Path()),
        keep=columns,
        format=format_of(format_text),
    )
    finish(client, client.start(work, Resources(workers=workers)), as_json=as_json, detach=detach)


@app.command()
def install_horovod() -> None:
    """Build Horovod for the installed TensorFlow, and install it."""
    horovod_build.ensure_installed(err)


app.command()(demo.demo)
app.command()(up.up)
app.command()(serve.serve)
app.command()(doctor.doctor)
app.command()(api.api)
app.command()(cluster.cluster)
app.command()(cluster.simulate)
app.add_typer(jobs.app, name="jobs")
app.add_typer(models.app, name="models")
app.add_typer(streams.app, name="stream")
app.add_typer(data.app, name="data")
app.add_typer(datasets.app, name="datasets")
app.add_typer(drive.app, name="drive")
app.add_typer(spaces.app, name="spaces")
app.add_typer(users.app, name="users")
app.add_typer(server.app, name="server")


def main() -> None:
    try:
        app()
    except StarloomError as error:
        if "--json" in sys.argv:
            print(json.dumps({"error": str(error)}))
        err.print(f"Error: {error}", style="red")
        sys.exit(1)
