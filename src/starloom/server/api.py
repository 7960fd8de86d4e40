"""The HTTP API's routes."""

import io
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import httpx
from fastapi import APIRouter, Query
from fastapi import Path as InPath
from sqlalchemy import select

from starloom import __version__
from starloom.cluster.backend import Backend
from starloom.errors import NotFoundError, SpecError, StarloomError
from starloom.server import jobs, submission, versions
from starloom.server.catalog import Catalog
from starloom.server.owners import AirflowApi
from starloom.server.tables import Airflow, Job, SnapshotRow, Space, StoreRow, Version, now
from starloom.spec import api, locations
from starloom.spec.snapshot import Snapshot
from starloom.spec.work import Assignment, Failure

JobId = Annotated[int, InPath(ge=0, lt=2**63)]
Limit = Annotated[int, Query(ge=1, le=1000)]


def job_routes(catalog: Catalog, backend: Backend, wake: Callable[[], None]) -> APIRouter:
    router = APIRouter(prefix="/jobs")

    @router.post("")
    def submit(request: api.JobRequest) -> api.JobView:
        with catalog.transaction() as session:
            view = jobs.view(session, submission.submit(session, catalog, request), backend)
        wake()
        return view

    @router.get("")
    def list_jobs(active: bool = False, limit: Limit = 100) -> list[api.JobView]:
        """The newest first."""
        query = select(Job).where(Job.state.in_(api.ACTIVE_STATES)) if active else select(Job)
        with catalog.transaction() as session:
            return [
                jobs.view(session, job, backend)
                for job in session.scalars(query.order_by(Job.id.desc()).limit(limit))
            ]

    @router.get("/{job_id}")
    def show(job_id: JobId) -> api.JobView:
        with catalog.transaction() as session:
            return jobs.view(session, jobs.find(session, job_id), backend)

    @router.get("/{job_id}/log")
    def log(
        job_id: JobId, cursor: Annotated[str, Query(pattern=r"^[0-9]{1,9}-[0-9]{1,15}$")] = "0-0"
    ) -> api.LogPage:
        with catalog.transaction() as session:
            return jobs.read_log(jobs.find(session, job_id), backend, cursor)

    @router.get("/{job_id}/assignment")
    def assignment(job_id: JobId) -> Assignment:
        """What its next attempt would be told."""
        with catalog.transaction() as session:
            job = jobs.find(session, job_id)
            return jobs.assignment(session, job, len(job.attempts) + 1)

    @router.post("/{job_id}/cancel")
    def cancel(job_id: JobId) -> api.JobView:
        with catalog.transaction() as session:
            job = jobs.find(session, job_id)
            jobs.stop(job, Failure(cause="cancel", message="A user cancelled it."))
            return jobs.view(session, job, backend)

    @router.post("/{job_id}/release")
    def release(job_id: JobId) -> None:
        """Its trigger was killed, which may or may not mean that its task was."""
        with catalog.transaction() as session:
            jobs.find(session, job_id).released = now()

    @router.post("/{job_id}/claim")
    def claim(job_id: JobId) -> api.JobView:
        """A trigger is still waiting for it."""
        with catalog.transaction() as session:
            job = jobs.find(session, job_id)
            job.released = None
            return jobs.view(session, job, backend)

    return router


def model_routes(catalog: Catalog) -> APIRouter:
    router = APIRouter()

    @router.post("/snapshots")
    def add_snapshot(snapshot: Snapshot) -> str:
        with catalog.transaction() as session:
            return session.merge(SnapshotRow(id=snapshot.id, content=snapshot)).id

    @router.get("/snapshots/{snapshot_id}")
    def show_snapshot(snapshot_id: str) -> Snapshot:
        with catalog.transaction() as session:
            if row := session.get(SnapshotRow, snapshot_id):
                return row.content
        raise NotFoundError(f'There is no snapshot "{snapshot_id}".')

    @router.get("/versions")
    def list_versions(name: str | None = None, limit: Limit = 100) -> list[api.VersionView]:
        """The newest first."""
        query = select(Version).where(Version.name == name) if name else select(Version)
        with catalog.transaction() as session:
            found = session.scalars(query.join(Job).order_by(Job.ended.desc()).limit(limit))
            return [versions.view(session, version) for version in found]

    @router.get("/versions/{reference:path}")
    def show_version(reference: str) -> api.VersionView:
        with catalog.transaction() as session:
            return versions.view(session, versions.find(session, reference))

    @router.post("/versions/{reference:path}/publish")
    def publish(reference: str, request: api.PublishRequest) -> api.Verdict:
        with catalog.transaction() as session:
            return versions.publish(session, versions.find(session, reference), request)

    return router


def settings_routes(catalog: Catalog) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    def health() -> dict[str, str]:
        return {"version": __version__}

    @router.get("/spaces")
    def list_spaces() -> list[api.SpaceView]:
        with catalog.transaction() as session:
            return [
                api.SpaceView(name=space.name, store=space.store.url)
                for space in session.scalars(select(Space))
            ]

    @router.put("/spaces/{name}/store")
    def set_store(name: str, request: api.StoreRequest) -> api.SpaceView:
        """New jobs write there. Older versions stay where they are."""
        wanted = StoreRow(
            location=locations.resolve(request.url, Path("/")).rstrip("/"),
            sealed_access=catalog.seal(request.access),
        )
        _try_out(catalog, wanted)
        with catalog.transaction() as session:
            if (space := session.get(Space, name)) is None:
                raise NotFoundError(f'There is no space "{name}".')
            space.store = session.query(StoreRow).filter_by(location=wanted.location).one_or_none() or wanted
            space.store.sealed_access = wanted.sealed_access
        return api.SpaceView(name=name, store=wanted.url)

    @router.put("/airflow")
    def watch_airflow(login: api.AirflowLogin) -> None:
        try:
            AirflowApi(login).log_in()
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError) as error:
            raise SpecError(f"Logging in to Airflow at {login.url} failed: {error}") from None
        with catalog.transaction() as session:
            session.merge(Airflow(url=login.url.rstrip("/"), sealed_login=catalog.seal(login)))

    return router


def _try_out(catalog: Catalog, row: StoreRow) -> None:
    folder = locations.join(row.url, f"probe-{secrets.token_hex(4)}")
    try:
        store = catalog.open_store(row)
        store.write(locations.join(folder, "probe"), io.BytesIO(b"probe"))
        store.read(locations.join(folder, "probe"))
        store.remove(folder)
    except StarloomError as error:
        raise SpecError(f"The server cannot write, read and delete in {row.url}: {error}") from None
