"""The pages' application: Airflow's login in front of every route, and errors as pages."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from starloom import errors
from starloom.operators.links import page_path
from starloom.plugins import cluster, datasets, jobs, models
from starloom.plugins.rendering import page
from starloom.plugins.visitors import guard
from starloom.spec.schema import describe

#: These pages share Airflow's origin, so even text that escaped its quoting must not be able to run.
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; frame-ancestors 'self'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}

_static = StaticFiles(directory=Path(__file__).with_name("static"))

app = FastAPI(dependencies=[Depends(guard)], openapi_url=None)
for section in (jobs, models, cluster, datasets):
    app.include_router(section.router)


@app.get("/")
def begin() -> Response:
    return RedirectResponse(page_path("jobs"))


@app.get("/static/{name}")
async def static(request: Request, name: str) -> Response:
    return await _static.get_response(name, request.scope)


@app.middleware("http")
async def add_headers(request: Request, handle: Callable[[Request], Awaitable[Response]]) -> Response:
    response = await handle(request)
    response.headers.update(_HEADERS)
    return response


@app.exception_handler(errors.StarloomError)
def refuse(request: Request, error: errors.StarloomError) -> Response:
    return _problem(request, errors.status_of(error), str(error))


@app.exception_handler(RequestValidationError)
def refuse_malformed(request: Request, error: RequestValidationError) -> Response:
    return _problem(request, 422, describe(error.errors()))


@app.exception_handler(HTTPException)
def refuse_unknown(request: Request, error: HTTPException) -> Response:
    is_logged_out = error.status_code in (401, 403)
    return _problem(request, error.status_code, "Log in to Airflow again." if is_logged_out else error.detail)


def _problem(request: Request, status: int, message: str) -> Response:
    if request.method != "GET":
        return JSONResponse({"message": message}, status)
    return page("problem", status, status=status, message=message)
