"""The server's API as Python calls."""

import getpass
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, TypeAdapter, ValidationError

from starloom import errors
from starloom.client import local_server
from starloom.spec import api, locations
from starloom.spec.access import REVEAL, S3Access
from starloom.spec.code import bundle
from starloom.spec.job import Resources
from starloom.spec.loading import SpecSource, load_spec
from starloom.spec.snapshot import Snapshot
from starloom.spec.work import Assignment, Train, Work
from starloom.storage.pinning import pin
from starloom.storage.stores import Stores

T = TypeVar("T")

#: Every request is safe to repeat. These are the pauses between tries.
_PAUSES = (0.0, 0.2, 1.0, 3.0)
_POLL_SECONDS = 0.2

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class Client:
    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        """By default `$STARLOOM_URL` and `$STARLOOM_TOKEN` or, without them, this home's own server."""
        self._url = url or os.environ.get("STARLOOM_URL")
        self._token = (token or os.environ.get("STARLOOM_TOKEN") or "").strip()
        self._http: httpx.Client | None = None
        if self._url and not self._token:
            raise errors.SpecError(
                f"The server at {self._url} needs a token: set STARLOOM_TOKEN, or the connection's password."
            )

    def pin(self, samples: Iterable[str], access: S3Access | None = None) -> str:
        """Record the files at these locations as they are now. Gives the snapshot's id."""
        absolute = [locations.resolve(location, Path()) for location in samples]
        return self._call(
            str, "POST", "snapshots", pin(absolute, Stores(access or S3Access.from_environment()))
        )

    def snapshot(self, snapshot_id: str) -> Snapshot:
        return self._call(Snapshot, "GET", f"snapshots/{quote(snapshot_id, safe='')}")

    def train(self, spec: SpecSource) -> api.JobView:
        """Pin a spec's samples and start training on them."""
        loaded = load_spec(spec)
        data, code = loaded.spec.data, bundle(loaded)
        if not data.train:
            raise errors.SpecError("data.train: say where the samples are.")
        validation = self.pin(data.validation) if data.validation else None
        return self.start(
            Train(spec=loaded.spec, samples=self.pin(data.train), validation=validation), code=code
        )

    def start(
        self, work: Work, resources: Resources | None = None, code: dict[str, str] | None = None
    ) -> api.JobView:
        """Start a job that this user owns, with the S3 credentials in the environment."""
        request = api.JobRequest(
            key=uuid.uuid4().hex,
            work=work,
            owner=api.UserOwner(name=getpass.getuser()),
            resources=resources,
            code=code or {},
            access=S3Access.from_environment(),
        )
        return self.submit(request)

    def submit(self, request: api.JobRequest) -> api.JobView:
        return self._call(api.JobView, "POST", "jobs", request)

    def jobs(self, *, active: bool = False, limit: int = 100) -> list[api.JobView]:
        return self._call(list[api.JobView], "GET", "jobs", active=active, limit=limit)

    def job(self, job_id: int) -> api.JobView:
        return self._call(api.JobView, "GET", f"jobs/{job_id}")

    def log(self, job_id: int, cursor: str = "0-0") -> api.LogPage:
        """Every line after `cursor`."""
        lines: list[str] = []
        while (page := self._call(api.LogPage, "GET", f"jobs/{job_id}/log", cursor=cursor)).lines:
            lines, cursor = [*lines, *page.lines], page.cursor
        return api.LogPage(lines=lines, cursor=cursor)

    def follow(self, job_id: int) -> Iterator[tuple[api.JobView, list[str]]]:
        """The job and its new log lines, again and again until it has ended."""
        cursor = "0-0"
        while True:
            job, page = self.job(job_id), self.log(job_id, cursor)
            yield job, page.lines
            if not job.is_active:
                return
            cursor = page.cursor
            time.sleep(_POLL_SECONDS)

    def wait(self, job_id: int) -> api.JobView:
        """The job when it has ended, however it did."""
        while (job := self.job(job_id)).is_active:
            time.sleep(_POLL_SECONDS)
        return job

    def cancel(self, job_id: int) -> api.JobView:
        return self._call(api.JobView, "POST", f"jobs/{job_id}/cancel")

    def claim(self, job_id: int) -> api.JobView:
        return self._call(api.JobView, "POST", f"jobs/{job_id}/claim")

    def release(self, job_id: int) -> None:
        self._call(object, "POST", f"jobs/{job_id}/release")

    def assignment(self, job_id: int) -> Assignment:
        return self._call(Assignment, "GET", f"jobs/{job_id}/assignment")

    def versions(self, name: str | None = None, *, limit: int = 100) -> list[api.VersionView]:
        return self._call(list[api.VersionView], "GET", "versions", name=name or "", limit=limit)

    def version(self, reference: str) -> api.VersionView:
        return self._call(api.VersionView, "GET", f"versions/{quote(reference, safe='')}")

    def publish(
        self, reference: str, gate: dict[str, str] | None = None, evaluation: int | None = None
    ) -> api.Verdict:
        request = api.PublishRequest(gate=gate or {}, evaluation=evaluation)
        return self._call(api.Verdict, "POST", f"versions/{quote(reference, safe='')}/publish", request)

    def spaces(self) -> list[api.SpaceView]:
        return self._call(list[api.SpaceView], "GET", "spaces")

    def set_store(self, url: str, access: S3Access) -> api.SpaceView:
        request = api.StoreRequest(url=locations.resolve(url, Path()), access=access)
        return self._call(api.SpaceView, "PUT", f"spaces/{api.DEFAULT_SPACE}/store", request)

    def watch_airflow(self, login: api.AirflowLogin) -> None:
        self._call(object, "PUT", "airflow", login)

    def health(self) -> dict[str, str]:
        return self._call(dict[str, str], "GET", "health")

    def _call(
        self, schema: type[T], method: str, path: str, body: BaseModel | None = None, **query: Any
    ) -> T:
        content = body.model_dump_json(context=REVEAL) if body else None
        for pause in _PAUSES:
            time.sleep(pause)
            http = self._http = self._http or self._connect()
            try:
                answer = http.request(method, path, content=content, params=query)
            except httpx.TransportError as error:
                trouble = str(error) or type(error).__name__
            else:
                if answer.is_success:
                    result: T = _adapter(schema).validate_json(answer.content)
                    return result
                # Another home's server may have taken the port of one that exited.
                if not answer.is_server_error and (self._url or answer.status_code != 401):
                    raise _refusal(answer)
                trouble = f"status {answer.status_code}"
            self._http = None
            http.close()
        raise errors.UnavailableError(
            f"The Starloom server at {http.base_url.netloc.decode()} does not answer: {trouble}"
        )

    def _connect(self) -> httpx.Client:
        if self._url:
            url, token = self._url, self._token
        else:
            local = local_server.ensure()
            url, token = local.url, local.token.get_secret_value()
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
