"""The HTTP application of `starloom serve`."""

import secrets
import time

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from starloom.errors import TooLargeError
from starloom.serving import requests
from starloom.serving.batching import Batching
from starloom.serving.following import Follower
from starloom.serving.monitoring import Monitor
from starloom.storage.formats.records import BadRecordError
from starloom.training.source import BadValueError


def create_app(follower: Follower, token: str) -> Starlette:
    monitor = Monitor(follower)
    batching = Batching(follower.predictor, monitor.batches.observe)

    def is_trusted(request: Request) -> bool:
        return secrets.compare_digest(
            request.headers.get("Authorization", "").encode(), f"Bearer {token}".encode()
        )

    def guard(request: Request) -> None:
        if not is_trusted(request):
            raise HTTPException(401, "This needs the token that `starloom serve` was started with.")

    async def score(request: Request) -> Response:
        began = time.perf_counter()
        try:
            guard(request)
            response = _json(answer := await batching.score(await _body(request)))
            monitor.candidates.inc(len(answer["score"]))
        except HTTPException as error:
            response = refuse(request, error)
        except TooLargeError as error:
            response = _problem(413, f"This is too large: {error}")
        except (BadRecordError, BadValueError, ClientDisconnect) as error:
            response = _problem(422, f"This cannot be scored: {error}")
        monitor.requests.labels(response.status_code).inc()
        monitor.seconds.observe(time.perf_counter() - began)
        return response

    async def health(request: Request) -> Response:
        """A load balancer has no token, and learns only that this answers."""
        release = follower.predictor.release
        details = {"model": release.model, "revision": release.revision, "trouble": follower.trouble}
        return _json({"status": "ok"} | (details if is_trusted(request) else {}))

    async def metrics(request: Request) -> Response:
        guard(request)
        return Response(generate_latest(monitor.registry), media_type=CONTENT_TYPE_LATEST)

    def refuse(_: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        return _problem(error.status_code, error.detail)

    routes = [
        Route("/v1/score", score, methods=["POST"]),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: refuse})


async def _body(request: Request) -> bytes:
    requests.check_size(int(request.headers.get("Content-Length", 0)))
    body = bytearray()
    async for piece in request.stream():
        body += piece
        requests.check_size(len(body))
    return bytes(body)


def _json(content: object, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type="application/json")


def _problem(status: int, message: str) -> Response:
    return _json({"error": "TooLargeError" if status == 413 else "StarloomError", "message": message}, status)
