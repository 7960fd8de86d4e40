"""The HTTP application: the routes behind tokens and a size limit, with one shape of error."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy.exc import DataError
from starlette.exceptions import HTTPException

from starloom import __version__, errors
from starloom.server.people import Caller
from starloom.spec.api import Problem
from starloom.spec.datasets import MAX_UPLOAD_BYTES
from starloom.spec.schema import describe

MAX_REQUEST_BYTES = 64 * 2**20

_STATUS = {
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.UnavailableError: 503,
}


def create_app(routers: list[APIRouter], identify: Callable[[str], Caller | None]) -> FastAPI:
    app = FastAPI(title="Starloom", version=__version__, docs_url=None, redoc_url=None)
    for router in routers:
        app.include_router(router, prefix="/v1")

    @app.middleware("http")
    async def guard(request: Request, handle: Callable[[Request], Awaitable[Response]]) -> Response:
        if request.scope["path"] == "/alive":  # a probe has no token, and learns only that this answers
            return Response()
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        request.state.caller = scheme == "Bearer" and await run_in_threadpool(identify, token)
        if not request.state.caller:
            return _problem(
                401, "StarloomError", "The server needs a token, and this one is unknown, expired or revoked."
            )
        if "Transfer-Encoding" in request.headers:
            return _problem(411, "StarloomError", "A request must state its length.")
        limit = MAX_UPLOAD_BYTES if request.scope["path"] == "/v1/drive/file" else MAX_REQUEST_BYTES
        if int(request.headers.get("Content-Length", 0)) > limit:
            return _problem(413, "StarloomError", f"This request may hold at most {limit >> 20:,} MiB.")
        return await handle(request)

    @app.exception_handler(errors.StarloomError)
    def refuse(_: Request, error: errors.StarloomError) -> Response:
        return _problem(_STATUS.get(type(error), 422), type(error).__name__, str(error))

    @app.exception_handler(DataError)
    def refuse_unstorable(_: Request, error: DataError) -> Response:
        return _problem(422, "SpecError", f"The catalog cannot hold this: {error.orig}")

    @app.exception_handler(RequestValidationError)
    def refuse_malformed(_: Request, error: RequestValidationError) -> Response:
        return _problem(422, "SpecError", describe(error.errors()))

    @app.exception_handler(HTTPException)
    def refuse_unrouted(_: Request, error: HTTPException) -> Response:
        return _problem(error.status_code, "StarloomError", error.detail)

    return app


def _problem(status: int, error: str, message: str) -> Response:
    return JSONResponse(Problem(error=error, message=message).model_dump(), status)
