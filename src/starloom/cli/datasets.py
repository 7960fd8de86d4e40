"""`starloom datasets`."""

from typing import Annotated

import typer

from starloom.cli.options import Lifetime, Limit, Samples, end_of
from starloom.cli.output import AsJson, group, show, show_record, show_records, show_table
from starloom.client import Client

app, by_default = group("Upload, register and share datasets.")

Name = Annotated[str, typer.Argument(metavar="NAME")]
Description = Annotated[str, typer.Option(help="What this version holds.")]


@by_default
def list_datasets(name: Annotated[str | None, typer.Argument()] = None, as_json: AsJson = False) -> None:
    """List the datasets that you may read, or one dataset's versions."""
    datasets = Client().datasets
    show_records("datasets", datasets.versions(name) if name else datasets.latest(), as_json)


@app.command("show")
def show_version(
    reference: Annotated[str, typer.Argument(metavar="NAME[@VERSION]")], as_json: AsJson = False
) -> None:
    """List a version's files."""
    show_records("files", Client().datasets.contents(reference).files, as_json)


@app.command()
def schema(
    reference: Annotated[str, typer.Argument(metavar="NAME[@VERSION]")], as_json: AsJson = False
) -> None:
    """Show a version's columns and their types, as found in its first rows."""
    columns = Client().datasets.columns(reference)
    show({"columns": columns}, as_json) if as_json else show_table(["column", "type"], columns.items())


@app.command()
def upload(name: Name, samples: Samples, description: Description = "", as_json: AsJson = False) -> None:
    """Make a version from copies that the server keeps."""
    show_record(Client().datasets.upload(name, samples, description), as_json)


@app.command()
def register(name: Name, samples: Samples, description: Description = "", as_json: AsJson = False) -> None:
    """Make a version of files that stay where they are. The server keeps your keys, to sign links."""
    show_record(Client().datasets.register(name, samples, description), as_json)


@app.command()
def request(name: Name, reason: Annotated[str, typer.Option()] = "", as_json: AsJson = False) -> None:
    """Ask a dataset's owner to let you read it."""
    Client().datasets.request(name, reason)
    show({"dataset": name, "state": "requested, if there is such a dataset"}, as_json)


@app.command()
def grants(as_json: AsJson = False) -> None:
    """List the requests and grants for your datasets."""
    show_records("grants", Client().datasets.grants(), as_json)


@app.command()
def approve(name: Name, user: str, lifetime: Lifetime = None, as_json: AsJson = False) -> None:
    """Let a user read every version of your dataset."""
    show_record(Client().datasets.approve(name, user, end_of(lifetime)), as_json)


@app.command("deny", help="Turn a request down.")
@app.command()
def revoke(name: Name, user: str, as_json: AsJson = False) -> None:
    """End a grant, and stop the jobs that rely on it."""
    show_record(Client().datasets.revoke(name, user), as_json)


@app.command()
def audit(
    name: Annotated[str | None, typer.Argument()] = None,
    limit: Limit = 50,
    before: Annotated[int | None, typer.Option(min=0, help="Only entries with a lower id.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show who asked for, was granted and mounted your datasets, the newest first."""
    show_records("audit", Client().datasets.audit(name, limit=limit, before=before), as_json)
