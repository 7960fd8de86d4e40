"""What many routes take."""

from typing import Annotated

from fastapi import Depends, Path, Request

from starloom.server.people import Caller


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


Who = Annotated[Caller, Depends(_caller)]
JobId = Annotated[int, Path(ge=0, lt=2**31)]
