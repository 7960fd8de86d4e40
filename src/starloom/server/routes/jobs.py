"""Routes for jobs."""

from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Path, Query
from sqlalchemy import select
from sqlalchemy.orm import Session

from starloom.errors import ForbiddenError, NotFoundError
from starloom.server import assignments, jobs, logs, snapshots
from starloom.server.catalog import Catalog
from starloom.server.people import Caller
from starloom.server.routes.parameters import Limit, Who
from starloom.server.scheduling import Scheduler
from starloom.server.tables import Job, now
from starloom.spec import api
from starloom.spec.people import Role
from starloom.spec.work import Assignment, Failure, snapshot_ids

JobId = Annotated[int, Path(ge=0, lt=2**31)]


def routes(catalog: Catalog, scheduler: Scheduler, wake: Callable[[], None]) -> APIRouter:
    router = APIRouter(prefix="/jobs")

    @router.post("")
    def submit(caller: Who, request: api.JobRequest, space: str | None = None) -> api.JobView:
        space = caller.enter(space, "member")
        with catalog.transaction(then=wake) as session:
            return jobs.view(session, caller, scheduler.submit(session, catalog, caller, space, request))

    @router.get("")
    def list_jobs(
        caller: Who, space: str | None = None, active: bool = False, limit: Limit = 100
    ) -> list[api.JobView]:
        """The newest first."""
        query = (
            select(Job).where(Job.space == caller.enter(space, "viewer")).order_by(Job.id.desc()).limit(limit)
        )
        with catalog.transaction() as session:
            found = session.scalars(query.where(Job.state.in_(api.ACTIVE_STATES)) if active else query)
            return [jobs.view(session, caller, job) for job in found]

    @router.get("/{job_id}")
    def show(caller: Who, job_id: JobId) -> api.JobView:
        with catalog.transaction() as session:
            return jobs.view(session, caller, _find(session, caller, job_id, "viewer"))

    @router.get("/{job_id}/log")
    def log(
        caller: Who, job_id: JobId, cursor: Annotated[str, Query(pattern=r"^[0-9]{1,9}-[0-9]{1,15}$")] = "0-0"
    ) -> api.LogPage:
        with catalog.transaction() as session:
            job = _find(session, caller, job_id, "viewer")
            if not jobs.may_see_words(session, caller, job):
                raise ForbiddenError(f"The log of job {job_id} {jobs.WITHHELD}")
            return logs.read(session, job, cursor)

    @router.get("/{job_id}/assignment")
    def assignment(caller: Who, job_id: JobId) -> Assignment:
        """What its next attempt would be told."""
        with catalog.transaction() as session:
            job = _find(session, caller, job_id, "member")
            for snapshot_id in snapshot_ids(job.work):
                snapshots.find(session, job.space, caller.name, snapshot_id)
            return assignments.assign(session, job, len(job.attempts) + 1)[0]

    @router.post("/{job_id}/cancel")
    def cancel(caller: Who, job_id: JobId) -> api.JobView:
        with catalog.transaction(then=wake) as session:
            job = _find_own(session, caller, job_id)
            jobs.stop(job, Failure(cause="cancel", message=f"The user {caller.name} cancelled it."))
            return jobs.view(session, caller, job)

    @router.post("/{job_id}/release")
    def release(caller: Who, job_id: JobId) -> None:
        """Its trigger was killed, which may or may not mean that its task was."""
        with catalog.transaction() as session:
            _find_own(session, caller, job_id).released = now()

    @router.post("/{job_id}/adopt")
    def adopt(caller: Who, job_id: JobId) -> api.JobView:
        """It goes on as its user's own, whatever becomes of its task."""
        with catalog.transaction() as session:
            job = _find_own(session, caller, job_id)
            job.owner, job.released = api.UserOwner(name=job.user), None
            return jobs.view(session, caller, job)

    @router.post("/{job_id}/claim")
    def claim(caller: Who, job_id: JobId) -> api.JobView:
        """A trigger is still waiting for it."""
        with catalog.transaction() as session:
            job = _find_own(session, caller, job_id)
            job.released = None
            return jobs.view(session, caller, job)

    return router


def _find(session: Session, caller: Caller, job_id: int, role: Role) -> Job:
    job = session.get(Job, job_id)
    if job is None or job.space not in caller.roles:
        raise NotFoundError(f"There is no job {job_id}.")
    caller.enter(job.space, role)
    return job


def _find_own(session: Session, caller: Caller, job_id: int) -> Job:
    """Another's job is for the space's owners to stop."""
    job = _find(session, caller, job_id, "member")
    return job if job.user == caller.name else _find(session, caller, job_id, "owner")
