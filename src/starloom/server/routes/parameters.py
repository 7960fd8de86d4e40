"""What many routes take."""

from typing import Annotated

from fastapi import Depends, Query, Request

from starloom.server.people import Caller


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


Who = Annotated[Caller, Depends(_caller)]
Limit = Annotated[int, Query(ge=1, le=1000)]
