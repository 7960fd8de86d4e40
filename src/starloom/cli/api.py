"""`starloom api`."""

import sys
from typing import Annotated
from urllib.parse import parse_qsl

import typer

from starloom.client import Client
from starloom.errors import SpecError


def api(
    method: Annotated[str, typer.Argument(help="GET, POST, PUT or DELETE.")],
    path: Annotated[str, typer.Argument(help="Below /v1, such as jobs?state=queued or openapi.json.")],
    body: Annotated[typer.FileBinaryRead | None, typer.Option(help="A file of JSON, or - for stdin.")] = None,
) -> None:
    """Call any route of the server's API, and print its answer."""
    route, _, query = path.lstrip("/").removeprefix("v1/").partition("?")
    if "//" in route or not method.isalpha():
        raise SpecError("Give a method and a path, such as: GET jobs/7. STARLOOM_URL names the server.")
    sys.stdout.buffer.write(
        Client().request(method, route, body.read() if body else None, **dict(parse_qsl(query)))
    )
