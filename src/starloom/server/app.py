"""The HTTP application: the routes behind a token and a size limit, with one shape of error."""

import secrets
from collections.abc import Awaitable, Callable

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from starloom import __version__, errors
from starloom.spec.api import Problem
from starloom.spec.schema import describe

MAX_REQUEST_BYTES = 64 * 2**20

_STATUS = {errors.NotFoundError: 404, errors.ConflictError: 409, errors.UnavailableError: 503}


def create_app(routers: list[APIRouter], token: str, on_request: Callable[[], None]) -> FastAPI:
    app = FastAPI(title="Starloom", version=__version__, docs_url=None, redoc_url=None)
    for router in routers:
        app.include_router(router, prefix="/v1")

    @app.middleware("http")
    async def guard(request: Request, handle: Callable[[Request], Awaitable[Response]]) -> Response:
        given = request.headers.get("Authorization", "")
        if not secrets.compare_digest(given.encode(), f"Bearer {token}".encode()):
            return _problem(401, "StarloomError", "The server needs its token, and this is not it.")
        if "Transfer-Encoding" in request.headers:
            return _problem(411, "StarloomError", "A request must state its length.")
        if int(request.headers.get("Content-Length", 0)) > MAX_REQUEST_BYTES:
            return _problem(
                413, "StarloomError", f"A request may hold at most {MAX_REQUEST_BYTES >> 20} MiB."
            )
        on_request()
        return await handle(request)

    @app.exception_handler(errors.StarloomError)
    def refuse(_: Request, error: errors.StarloomError) -> Response:
        return _problem(_STATUS.get(type(error), 422), type(error).__name__, str(error))

    @app.exception_handler(RequestValidationError)
    def refuse_malformed(_: Request, error: RequestValidationError) -> Response:
        return _problem(422, "SpecError", describe(error.errors()))

    @app.exception_handler(HTTPException)
    def refuse_unrouted(_: Request, error: HTTPException) -> Response:
        return _problem(error.status_code, "StarloomError", error.detail)

    return app


def _problem(status: int, error: str, message: str) -> Response:
    return JSONResponse(Problem(error=error, message=message).model_dump(), status)
