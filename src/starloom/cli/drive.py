"""`starloom drive`."""

from typing import Annotated

import typer

from starloom.cli.output import AsJson, group, show, show_records
from starloom.client import Client
from starloom.errors import NotFoundError
from starloom.spec.access import Access

app, by_default = group("Keep files on the server, where your jobs read them as drive://PATH.")


@by_default
def list_files(path: Annotated[str, typer.Argument()] = "", as_json: AsJson = False) -> None:
    """List your files."""
    show_records("files", Client().drive.files(path), as_json)


@app.command()
def put(source: str, folder: Annotated[str, typer.Argument()] = "", as_json: AsJson = False) -> None:
    """Copy a file, or the samples in a folder or glob, into FOLDER of your drive."""
    show({"files": Client().drive.put(source, folder)}, as_json)


@app.command()
def get(path: str, folder: Annotated[str, typer.Argument()] = ".", as_json: AsJson = False) -> None:
    """Copy a file, or what is in a folder, from your drive into FOLDER."""
    show({"files": Client().drive.get(path, folder)}, as_json)


@app.command()
def remove(path: str, as_json: AsJson = False) -> None:
    """Delete a file or a folder. Dataset versions keep what they hold."""
    if not (removed := Client().drive.remove(path)):
        raise NotFoundError(f'There is nothing at "{path}" in your drive.')
    show({"removed": removed}, as_json)


@app.command()
def set_store(
    url: Annotated[str, typer.Argument(help="A folder, s3:// or cos://.")], as_json: AsJson = False
) -> None:
    """Send everyone's new uploads there, with the keys that are in the environment now."""
    show({"store": Client().drive.set_store(url, Access.from_environment())}, as_json)
