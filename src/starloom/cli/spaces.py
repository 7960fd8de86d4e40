"""`starloom spaces`."""

from typing import Annotated

import typer

from starloom.cli.output import AsJson, group, show_record, show_records
from starloom.client import Client
from starloom.spec.access import Access
from starloom.spec.people import Role

app, by_default = group("Make spaces, say who is in them, and set where their checkpoints go.")


@by_default
def list_spaces(as_json: AsJson = False) -> None:
    """List your spaces, with their stores, members and quotas."""
    show_records("spaces", Client().spaces(), as_json)


@app.command()
def create(name: str, as_json: AsJson = False) -> None:
    """Make a space."""
    show_record(Client().create_space(name), as_json)


@app.command()
def add(
    space: str, user: str, role: Annotated[Role, typer.Option()] = "member", as_json: AsJson = False
) -> None:
    """Add a user to a space, or change their role."""
    show_record(Client().set_role(space, user, role), as_json)


@app.command()
def remove(space: str, user: str, as_json: AsJson = False) -> None:
    """Take a user out of a space, and stop their jobs there."""
    show_record(Client().remove_member(space, user), as_json)


@app.command()
def set_quota(
    space: str,
    kind: Annotated[str, typer.Argument(help='A GPU type, "cpu" or "slot", as `starloom cluster` shows.')],
    amount: Annotated[int | None, typer.Argument(help="Without it, the quota is taken away.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say how much a space's high jobs may hold."""
    show_record(Client().set_quota(space, kind, amount), as_json)


@app.command()
def set_store(
    url: Annotated[str, typer.Argument(help="A folder, s3://, cos:// or hdfs://.")], as_json: AsJson = False
) -> None:
    """Send new jobs' checkpoints there, with the credentials that are in the environment now."""
    show_record(Client().set_store(url, Access.from_environment()), as_json)
