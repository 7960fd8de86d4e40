"""The server's API as Python calls."""

import getpass
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

from starloom import errors
from starloom.client.connection import Connection, Paged, path_of
from starloom.client.datasets import Datasets
from starloom.client.drive import Drive
from starloom.client.lineages import Lineages
from starloom.client.locating import locate
from starloom.client.outputs import Outputs
from starloom.client.users import Users
from starloom.spec import api, locations
from starloom.spec.access import Access, Links
from starloom.spec.code import bundle
from starloom.spec.command import CommandSpec
from starloom.spec.kinds import AnySpec
from starloom.spec.loading import LoadedSpec, SpecSource, load_any, load_spec
from starloom.spec.people import Role, RoleRequest
from starloom.spec.release import Release
from starloom.spec.resources import QuotaRequest, Resources
from starloom.spec.schema import suggest, validate
from starloom.spec.snapshot import Snapshot
from starloom.spec.supervised import SupervisedSpec
from starloom.spec.work import Assignment, Run, TrainStream, Work, training_of

_POLL_SECONDS = 0.2


class Client:
    def __init__(self, url: str | None = None, token: str | None = None, space: str | None = None) -> None:
        """By default `$STARLOOM_URL`, `$STARLOOM_TOKEN` and `$STARLOOM_SPACE`, or this home's own server."""
        self._use(Connection(url, token, space))

    def within(self, space: str | None) -> Self:
        """A client for another space."""
        return copy(self)._use(self._connection.narrowed(space=space))

    def acting_as(self, user: str) -> Self:
        """For an administrator's token: a client that may do just what this user may, in their name."""
        return copy(self)._use(self._connection.narrowed(user=user))

    def _use(self, connection: Connection) -> Self:
        self._connection, self._call, self._pages = connection, connection.call, connection.pages
        self.drive, self.datasets, self.users = Drive(connection), Datasets(connection), Users(connection)
        self.lineages, self.outputs = Lineages(connection), Outputs(connection)
        return self

    def locate(
        self, samples: Iterable[str], access: Access | None = None, *, whole: bool = False
    ) -> Snapshot:
        """The files at these locations as they are now."""
        return locate(self._connection, samples, access or Access.from_environment(), whole=whole)

    def pin(self, samples: Iterable[str], access: Access | None = None, *, whole: bool = False) -> str:
        """Record the files at these locations as they are now. Gives the snapshot's id.

        :param whole: for a task or a command: keep files that are empty, or whose names start with `_`.
        """
        return self._call(str, "POST", "snapshots", self.locate(samples, access, whole=whole))

    def mount(self, snapshot: Snapshot) -> Links:
        """Links to a snapshot's dataset and drive files, for reading them outside a job."""
        needs_links = any(locations.is_mounted(file.url) for file in snapshot.files)
        links = self._call(Links, "POST", "mounts", snapshot) if needs_links else {}
        for url, link in links.items():
            if not locations.scheme_of(link.url) and not os.access(link.url, os.R_OK):
                raise errors.DataError(
                    f"{url} is kept in a folder that cannot be read from here. "
                    "Jobs may still read it; for this, run the command on the server's machine."
                )
        return links

    def snapshot(self, snapshot_id: str) -> Snapshot:
        return self._call(Snapshot, "GET", path_of("snapshots", snapshot_id))

    def train(self, spec: SpecSource | LoadedSpec[AnySpec], *, key: str | None = None) -> api.JobView:
        """Pin a spec's samples and start training on them, or running its command."""
        loaded = load_any(spec)
        code = bundle(loaded)
        if isinstance(loaded.spec, CommandSpec):
            return self.start(self.pin_inputs(loaded.spec), code=code, key=key)
        if not (data := loaded.spec.data).train:
            raise errors.SpecError("data.train: say where the samples are.")
        pin = partial(self.pin, whole=isinstance(loaded.spec, SupervisedSpec))
        validation = pin(data.validation) if data.validation else None
        return self.start(training_of(loaded.spec, pin(data.train), validation), code=code, key=key)

    def pin_inputs(self, spec: CommandSpec, access: Access | None = None) -> Run:
        return Run(
            spec=spec,
            inputs={name: self.pin(places, access, whole=True) for name, places in spec.inputs.items()},
        )

    def train_stream(self, spec: SpecSource, gate: dict[str, str] | None = None) -> api.JobView:
        """Train on a spec's `stream` until cancelled. A running job whose spec differs is replaced."""
        loaded = load_spec(spec)
        return self.start(
            validate(TrainStream, {"spec": loaded.spec, "gate": gate or {}}, "spec"), code=bundle(loaded)
        )

    def start(
        self,
        work: Work,
        resources: Resources | None = None,
        code: dict[str, str] | None = None,
        *,
        key: str | None = None,
    ) -> api.JobView:
        """Start a job that this user owns, with the stores' credentials in the environment.

        :param key: asking again with the same one gives the same job.
        """
        if key is not None and not 0 < len(key) <= api.MAX_KEY:
            raise errors.SpecError(f"key: give 1 to {api.MAX_KEY} characters.")
        request = api.JobRequest(
            key=key or uuid.uuid4().hex,
            work=work,
            owner=api.UserOwner(name=getpass.getuser()),
            resources=resources,
            code=code or {},
            access=Access.from_environment(),
        )
        return self.submit(request)

    def submit(self, request: api.JobRequest) -> api.JobView:
        return self._call(api.JobView, "POST", "jobs", request)

    def jobs(
        self, *, limit: int | None = 100, cursor: str | None = None, **filters: Unpack[api.JobFilter]
    ) -> Paged[api.JobView]:
        """The newest first."""
        if unknown := filters.keys() - (known := api.JobFilter.__annotations__):
            raise errors.SpecError(f'Jobs have no filter "{min(unknown)}". {suggest(min(unknown), known)}')
        return self._pages(api.JobView, "jobs", limit, cursor, **filters)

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

    def adopt(self, job_id: int) -> api.JobView:
        return self._call(api.JobView, "POST", f"jobs/{job_id}/adopt")

    def release(self, job_id: int) -> None:
        self._call(object, "POST", f"jobs/{job_id}/release")

    def assignment(self, job_id: int) -> Assignment:
        return self._call(Assignment, "GET", f"jobs/{job_id}/assignment")

    def models(self, *, limit: int | None = None, cursor: str | None = None) -> Paged[api.ModelView]:
        return self._pages(api.ModelView, "models", limit, cursor)

    def model(self, name: str) -> api.ModelView:
        return self._call(api.ModelView, "GET", path_of("models", name))

    def versions(
        self, name: str | None = None, *, limit: int | None = 100, cursor: str | None = None
    ) -> Paged[api.VersionView]:
        """The newest first."""
        return self._pages(api.VersionView, "versions", limit, cursor, name=name)

    def version(self, reference: str) -> api.VersionView:
        return self._call(api.VersionView, "GET", path_of("versions", reference))

    def publish(
        self, reference: str, gate: dict[str, str] | None = None, evaluation: int | None = None
    ) -> api.Verdict:
        request = api.PublishRequest(gate=gate or {}, evaluation=evaluation)
        return self._call(api.Verdict, "POST", path_of("versions", reference, "publish"), request)

    def release_of(self, reference: str) -> Release:
        return self._call(Release, "POST", path_of("versions", reference, "release"))

    def pin_version(self, reference: str) -> api.VersionView:
        """Serve this version, whatever is published later."""
        request = api.PinRequest(version=(label := self.version(reference).model))
        return self._call(api.VersionView, "PUT", path_of("models", label.partition("@")[0], "pin"), request)

    def unpin(self, name: str) -> api.VersionView:
        return self._call(api.VersionView, "PUT", path_of("models", name, "pin"), api.PinRequest())

    def roll_back(self, name: str, away_from: str | None = None) -> api.VersionView:
        """Pin the published version before one, by default the one that is served."""
        request = api.RollbackRequest(away_from=away_from or self.version(name).model)
        return self._call(api.VersionView, "POST", path_of("models", name, "rollback"), request)

    def spaces(self) -> list[api.SpaceView]:
        return self._pages(api.SpaceView, "spaces")

    def create_space(self, name: str) -> api.SpaceView:
        return self._call(api.SpaceView, "PUT", path_of("spaces", name))

    def set_role(self, space: str, user: str, role: Role) -> api.SpaceView:
        return self._call(
            api.SpaceView, "PUT", path_of("spaces", space, "members", user), RoleRequest(role=role)
        )

    def remove_member(self, space: str, user: str) -> api.SpaceView:
        return self._call(api.SpaceView, "DELETE", path_of("spaces", space, "members", user))

    def set_quota(self, space: str, kind: str, amount: int | None) -> api.SpaceView:
        request = validate(QuotaRequest, {"amount": amount}, "quota")
        return self._call(api.SpaceView, "PUT", path_of("spaces", space, "quotas", kind), request)

    def cluster(self) -> api.ClusterView:
        return self._call(api.ClusterView, "GET", "cluster")

    def set_store(self, url: str, access: Access) -> api.SpaceView:
        request = api.StoreRequest(url=locations.resolve(url, Path()), access=access)
        return self._call(api.SpaceView, "PUT", "store", request)

    def watch_airflow(self, login: api.AirflowLogin) -> None:
        self._call(object, "PUT", "airflow", login)

    def health(self) -> api.Health:
        return self._call(api.Health, "GET", "health")

    def metrics(self) -> str:
        """In Prometheus's text format."""
        return self.request("GET", "metrics").decode()

    def request(self, method: str, path: str, content: bytes | None = None, /, **query: Any) -> bytes:
        """Any call, by its path below /v1."""
        return self._connection.request(method, path, content, **query)
