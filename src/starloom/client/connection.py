"""Requests to the server: finding it, trying again, and turning its refusals into errors."""

import os
import time
from collections.abc import Callable
from copy import copy
from functools import cache
from typing import Any, BinaryIO, Self, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, TypeAdapter, ValidationError

from starloom import errors
from starloom.client import local_server
from starloom.spec import api, locations
from starloom.spec.access import REVEAL
from starloom.spec.people import TOKEN_PREFIX

T = TypeVar("T")

#: Every request is safe to repeat. These are the pauses between tries.
_PAUSES = (0.0, 0.2, 1.0, 3.0)
#: The server passes a large upload on to its store before it answers.
_TRANSFER_SECONDS = 1800

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def path_of(*names: object) -> str:
    """Each name stays one part of the path, whatever it holds."""
    if "" in names or any("/" in str(name) for name in names[1:] if names[0] != "versions"):
        raise errors.SpecError("A name cannot be empty or hold a slash.")
    return "/".join(quote(str(name), safe="").replace(".", "%2E") for name in names)


class Paged(list[T]):
    """Some of a list's items."""

    #: The `cursor` that goes on after them. None if there are no more.
    next: str | None = None


class _Link:
    """What connections that differ only in their space and user share."""

    http: httpx.Client | None = None


class Connection:
    def __init__(self, url: str | None, token: str | None, space: str | None) -> None:
        self._url = url or os.environ.get("STARLOOM_URL")
        self._token = (token or os.environ.get("STARLOOM_TOKEN") or "").strip()
        self._space = space or os.environ.get("STARLOOM_SPACE")
        self._link, self._headers = _Link(), dict[str, str]()
        if not (self._url or self._token.startswith(TOKEN_PREFIX)):
            self._token = ""  # meant for `server run`; this home's server tells its own
        if self._url and not self._token:
            raise errors.SpecError(
                f"The server at {self._url} needs a token: set STARLOOM_TOKEN, or the connection's password."
            )

    def narrowed(self, space: str | None = None, user: str | None = None) -> Self:
        other = copy(self)
        other._space = space or self._space
        other._headers = self._headers if user is None else {api.ACTING_HEADER: quote(user, safe="")}
        return other

    def call(
        self, schema: type[T], method: str, path: str, body: BaseModel | None = None, /, **query: Any
    ) -> T:
        content = body.model_dump_json(context=REVEAL).encode() if body else None
        result: T = _adapter(schema).validate_json(self.request(method, path, content, **query))
        return result

    def request(self, method: str, path: str, content: bytes | None = None, /, **query: Any) -> bytes:
        given = {name: value for name, value in {"space": self._space, **query}.items() if value is not None}
        return self._send(
            lambda http: http.request(method, path, content=content, params=given, headers=self._headers)
        ).content

    def pages(
        self, schema: type[T], path: str, limit: int | None = None, cursor: str | None = None, /, **query: Any
    ) -> Paged[T]:
        """Up to `limit` items of a list or, without one, all of them."""
        found = Paged[T]()
        while True:
            size = api.MAX_PAGE if limit is None else min(limit - len(found), api.MAX_PAGE)
            page = self.call(api.Page[schema], "GET", path, limit=size, cursor=cursor, **query)  # type: ignore[valid-type]
            found += page.items
            found.next = cursor = page.next
            if cursor is None or len(found) == limit:
                return found

    def upload(self, path: str, content: BinaryIO, size: int, /, **query: Any) -> None:
        def send(http: httpx.Client) -> httpx.Response:
            content.seek(0)
            chunks = iter(lambda: content.read(8 * 2**20), b"")
            headers = {
                "Content-Length": str(size),
                "Content-Type": "application/octet-stream",
            } | self._headers
            return http.put(path, content=chunks, params=query, headers=headers, timeout=_TRANSFER_SECONDS)

        self._send(send)

    def download(self, path: str, target: BinaryIO, /, **query: Any) -> None:
        def send(http: httpx.Client) -> httpx.Response:
            with http.stream("GET", path, params=query, headers=self._headers) as answer:
                if answer.is_success:
                    target.seek(0)
                    target.truncate()
                    target.writelines(answer.iter_bytes())
                else:
                    answer.read()
            return answer

        self._send(send)

    def _send(self, send: Callable[[httpx.Client], httpx.Response]) -> httpx.Response:
        for pause in _PAUSES:
            time.sleep(pause)
            http = self._link.http = self._link.http or self._connect()
            try:
                answer = send(http)
            except httpx.TransportError as error:
                trouble = str(error) or type(error).__name__
            else:
                if answer.is_success:
                    return answer
                # Another home's server may have taken the port of one that exited.
                if not answer.is_server_error and (self._token or answer.status_code != 401):
                    raise _refusal(answer)
                trouble = (
                    str(_refusal(answer)) if answer.status_code == 503 else f"status {answer.status_code}"
                )
            self._link.http = None  # not closed, since other threads may be using it
        raise errors.UnavailableError(
            f"The Starloom server at {http.base_url.netloc.decode()} does not answer: {trouble}"
        )

    def _connect(self) -> httpx.Client:
        if self._url:
            url, token = self._url, self._token
        else:
            local = local_server.ensure()
            url, token = local.url, self._token or local.token.get_secret_value()
        return httpx.Client(
            base_url=f"{url.rstrip('/')}/v1/",
            headers={"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
            timeout=httpx.Timeout(60, connect=5),
            trust_env=not locations.is_loopback(url),
        )


def _refusal(answer: httpx.Response) -> errors.StarloomError:
    try:
        problem = api.Problem.model_validate_json(answer.content)
    except ValidationError:
        return errors.StarloomError(f"{answer.url} answered {answer.status_code}. Is it a Starloom server?")
    kinds = {kind.__name__: kind for kind in errors.StarloomError.__subclasses__()}
    return kinds.get(problem.error, errors.StarloomError)(problem.message)
