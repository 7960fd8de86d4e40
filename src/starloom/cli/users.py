"""`starloom users`."""

from typing import Annotated

import typer

from starloom.cli.options import Lifetime, end_of
from starloom.cli.output import AsJson, err, group, show, show_record, show_records
from starloom.client import Client
from starloom.spec.access import REVEAL

app, by_default = group("Add users, and issue and revoke their tokens.")


@by_default
def list_users(as_json: AsJson = False) -> None:
    """List users and their roles."""
    show_records("users", Client().users.all(), as_json)


@app.command()
def me(as_json: AsJson = False) -> None:
    """Show whose token this is, and their roles."""
    show_record(Client().users.me(), as_json)


@app.command()
def add(
    name: str,
    admin: Annotated[bool, typer.Option("--admin", help="Let them manage users, spaces and stores.")] = False,
    as_json: AsJson = False,
) -> None:
    """Add a user, or change whether one is an administrator."""
    show_record(Client().users.add(name, is_admin=admin), as_json)


@app.command()
def issue_token(
    name: str, label: Annotated[str, typer.Option()] = "", lifetime: Lifetime = None, as_json: AsJson = False
) -> None:
    """Print a new token for a user."""
    show(Client().users.issue_token(name, label, end_of(lifetime)).model_dump(context=REVEAL), as_json)
    err.print("The server keeps only its hash, so it cannot be shown again.")


@app.command()
def tokens(name: str, as_json: AsJson = False) -> None:
    """List a user's tokens."""
    show_records("tokens", Client().users.tokens(name), as_json)


@app.command()
def revoke_token(
    name: str, token_id: Annotated[str, typer.Argument(metavar="ID")], as_json: AsJson = False
) -> None:
    """Make a token useless at once."""
    show_record(Client().users.revoke_token(name, token_id), as_json)
