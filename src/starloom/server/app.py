"""The HTTP application: the routes behind tokens and a size limit, with one shape of error."""

import time
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from sqlalchemy.exc import DataError
from starlette.exceptions import HTTPException

from starloom import __version__, errors
from starloom.server.catalog import Catalog
from starloom.server.monitoring import Monitor
from starloom.server.people import Caller
from starloom.server.routes import cluster, datasets, drives, jobs, lineages, models, outputs, spaces, users
from starloom.server.scheduling import Scheduler
from starloom.spec.api import ACTING_HEADER, Problem
from starloom.spec.datasets import MAX_UPLOAD_BYTES
from starloom.spec.schema import describe

MAX_REQUEST_BYTES = 64 * 2**20

_ABOUT = (
    "A list answers with `items` and `next`, which is the `cursor` of the page after it. With an "
    f"administrator's token, a request acts as the user whom its `{ACTING_HEADER}` header names."
)
_PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {
        "description": meaning,
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}},
    }
    for status, meaning in {"4XX": "Refused.", "5XX": "Trying again may help."}.items()
}


def create_app(
    catalog: Catalog,
    scheduler: Scheduler,
    monitor: Monitor,
    wake: Callable[[], None],
    identify: Callable[[str], Caller | None],
) -> FastAPI:
    """`wake` is called when the controller has something new to do."""
    app = FastAPI(
        title="Starloom",
        version=__version__,
        description=_ABOUT,
        openapi_url="/v1/openapi.json",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    routers: dict[str, APIRouter] = {
        "jobs": jobs.routes(catalog, scheduler, wake),
        "outputs": outputs.routes(catalog),
        "models": models.routes(catalog, wake),
        "lineages": lineages.routes(catalog, wake),
        "datasets": datasets.routes(catalog),
        "drives": drives.routes(catalog),
        "cluster": cluster.routes(catalog, scheduler),
        "spaces": spaces.routes(catalog),
        "users": users.routes(catalog),
        "monitoring": monitor.routes(),
    }
    for tag, router in routers.items():
        # The scheme is only described here. The guard checks the token, before a body is read.
        described = [Depends(HTTPBearer(auto_error=False))]
        app.include_router(router, prefix="/v1", tags=[tag], dependencies=described, responses=_PROBLEMS)
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        (document := generate())["components"]["schemas"]["Problem"] = Problem.model_json_schema()
        return document

    app.openapi = openapi  # type: ignore[method-assign]

    def caller_of(request: Request) -> Caller | None:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        caller = identify(token) if scheme == "Bearer" else None
        if caller and ACTING_HEADER in request.headers:
            with catalog.transaction() as session:
                return caller.acting_as(session, unquote(request.headers[ACTING_HEADER]))
        return caller

    async def guard(request: Request) -> Response | None:
        try:
            request.state.caller = await run_in_threadpool(caller_of, request)
        except errors.ForbiddenError as error:
            return _refuse(request, error)
        if not request.state.caller:
            message = "The server needs a token, and this one is unknown, expired or revoked."
            return _problem(401, "StarloomError", message, {"WWW-Authenticate": "Bearer"})
        if "Transfer-Encoding" in request.headers:
            return _problem(411, "StarloomError", "A request must state its length.")
        limit = MAX_UPLOAD_BYTES if request.scope["path"] == "/v1/drive/file" else MAX_REQUEST_BYTES
        if int(request.headers.get("Content-Length", 0)) > limit:
            return _problem(413, "StarloomError", f"This request may hold at most {limit >> 20:,} MiB.")
        return None

    @app.middleware("http")
    async def serve(request: Request, handle: Callable[[Request], Awaitable[Response]]) -> Response:
        if request.scope["path"] == "/alive":  # a probe has no token, and learns only that this answers
            return Response()
        began, status = time.perf_counter(), 500
        try:
            response = await guard(request) or await handle(request)
            status, response.headers["X-Content-Type-Options"] = response.status_code, "nosniff"
            return response
        finally:
            route = (
                request.scope.get("route") if status != 405 else None
            )  # so that no caller makes up a label
            labels = (request.method, route.path_format) if route else ("", "")
            monitor.requests.labels(*labels, status).observe(time.perf_counter() - began)

    for kind in (
        errors.StarloomError,
        DataError,
        UnicodeError,
        RequestValidationError,
        HTTPException,
        Exception,
    ):
        app.add_exception_handler(kind, _refuse)
    return app


def _refuse(_: Request, error: Exception) -> Response:
    match error:
        case errors.StarloomError():
            return _problem(errors.status_of(error), type(error).__name__, str(error))
        case DataError():
            return _problem(422, "SpecError", f"The catalog cannot hold this: {error.orig}")
        case UnicodeError():
            return _problem(422, "SpecError", "Some of this text is not valid Unicode.")
        case RequestValidationError():
            return _problem(422, "SpecError", describe(error.errors()))
        case HTTPException():
            return _problem(error.status_code, "StarloomError", error.detail, error.headers)
    return _problem(500, "StarloomError", "The server failed. Its log says why.")


def _problem(status: int, error: str, message: str, headers: Any = None) -> Response:
    whole = message.encode(errors="replace").decode()  # it may quote half of a surrogate pair
    return JSONResponse(Problem(error=error, message=whole).model_dump(), status, headers)
