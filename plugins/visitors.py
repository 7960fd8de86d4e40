"""Who is asking: Airflow says so, and the server then answers as it would to that user."""

import os
from functools import cache
from typing import Annotated

from airflow.api_fastapi.core_api.security import GetUserDep
from fastapi import Depends, Request

from starloom.client import Client, local_server
from starloom.errors import ForbiddenError, UnavailableError
from starloom.operators.hook import StarloomHook

#: A form on another site cannot send a header, and a script there needs a permission to.
OWN_HEADER = "Starloom-Page"


@cache
def _server() -> Client:
    """Not through the DAGs' connection, since whoever can write a DAG can read its token."""
    if not (os.environ.get("STARLOOM_URL") or local_server.is_running()) and StarloomHook().find_connection():
        raise UnavailableError(
            "These pages do not know the server. Give Airflow's API server STARLOOM_URL, and an "
            "administrator's token as STARLOOM_TOKEN."
        )
    return Client()


async def guard(request: Request, _user: GetUserDep) -> None:
    """For every route."""
    is_own = OWN_HEADER in request.headers and request.headers.get("Sec-Fetch-Site") in (None, "same-origin")
    if request.method != "GET" and not is_own:
        raise ForbiddenError("A change must come from Starloom's own pages.")


def _visitor(user: GetUserDep) -> Client:
    return _server().acting_as(user.get_name())


Visitor = Annotated[Client, Depends(_visitor)]
