"""Routes for jobs."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from sqlalchemy import select
from sqlalchemy.orm import Session

from starloom.server import assignments, jobs, snapshots
from starloom.server.catalog import Catalog
from starloom.server.people import Caller
from starloom.server.routes.paging import Paging
from starloom.server.routes.parameters import JobId, Who
from starloom.server.scheduling import Scheduler
from starloom.server.tables import Job, Reading, now
from starloom.spec import api
from starloom.spec.work import Assignment, Failure, snapshot_ids


@dataclass
class _Columns:
    """The filters that a job's own columns must equal."""

    state: api.JobState | None = None
    kind: str | None = None
    user: str | None = None
    subject: Annotated[str | None, Query(alias="model")] = None
    airflow: str | None = None
    dag_id: str | None = None
    task_id: str | None = None
    run_id: str | None = None
    map_index: Annotated[int | None, Query(ge=-1, lt=2**31)] = None


def routes(catalog: Catalog, scheduler: Scheduler, wake: Callable[[], None]) -> APIRouter:
    router = APIRouter(prefix="/jobs")

    @router.post("")
    def submit_job(caller: Who, request: api.JobRequest, space: str | None = None) -> api.JobView:
        """The same `key` again gives the same job. With other work, it is a conflict."""
        space = caller.enter(space, "member")
        with catalog.transaction(then=wake) as session:
            return jobs.view(session, caller, scheduler.submit(session, catalog, caller, space, request))

    @router.get("")
    def list_jobs(
        caller: Who,
        paging: Paging,
        columns: Annotated[_Columns, Depends()],
        space: str | None = None,
        everywhere: Annotated[bool, Query(description="In any of the caller's spaces.")] = False,
        active: Annotated[bool, Query(description="Only those that have not ended.")] = False,
        dataset: str | None = None,
    ) -> api.Page[api.JobView]:
        """The newest first."""
        spaces = caller.roles if everywhere else [caller.enter(space, "viewer")]
        given = {name: value for name, value in asdict(columns).items() if value is not None}
        query, key = select(Job.id).filter_by(**given).where(Job.space.in_(spaces)), Job.id
        if active:
            query = query.where(Job.state.in_(api.ACTIVE_STATES))
        if dataset:
            query, key = query.join(Reading).where(Reading.dataset == dataset), Reading.job_id

        def view(ids: Sequence[int]) -> list[api.JobView]:
            return jobs.views(session, caller, ids)

        with catalog.transaction() as session:
            return paging.of(session, query, view, key, descending=True)

    @router.get("/{job_id}")
    def show_job(caller: Who, job_id: JobId) -> api.JobView:
        with catalog.transaction() as session:
            return jobs.view(session, caller, jobs.find_as(session, caller, job_id, "viewer"))

    @router.get("/{job_id}/assignment")
    def show_assignment(caller: Who, job_id: JobId) -> Assignment:
        """What its next attempt would be told."""
        with catalog.transaction() as session:
            job = jobs.find_as(session, caller, job_id, "member")
            for snapshot_id in snapshot_ids(job.work):
                snapshots.find(session, job.space, caller.name, snapshot_id)
            return assignments.assign(session, job, len(job.attempts) + 1)[0]

    @router.post("/{job_id}/cancel")
    def cancel_job(caller: Who, job_id: JobId) -> api.JobView:
        with catalog.transaction(then=wake) as session:
            job = _find_own(session, caller, job_id)
            jobs.stop(job, Failure(cause="cancel", message=f"The user {caller.name} cancelled it."))
            return jobs.view(session, caller, job)

    @router.post("/{job_id}/release")
    def release_job(caller: Who, job_id: JobId) -> None:
        """Its trigger was killed, which may or may not mean that its task was."""
        with catalog.transaction() as session:
            _find_own(session, caller, job_id).released = now()

    @router.post("/{job_id}/adopt")
    def adopt_job(caller: Who, job_id: JobId) -> api.JobView:
        """It goes on as its user's own, whatever becomes of its task."""
        with catalog.transaction() as session:
            job = _find_own(session, caller, job_id)
            job.owner, job.released = api.UserOwner(name=job.user), None
            return jobs.view(session, caller, job)

    @router.post("/{job_id}/claim")
    def claim_job(caller: Who, job_id: JobId) -> api.JobView:
        """A trigger is still waiting for it."""
        with catalog.transaction() as session:
            job = _find_own(session, caller, job_id)
            job.released = None
            return jobs.view(session, caller, job)

    return router


def _find_own(session: Session, caller: Caller, job_id: int) -> Job:
    """Another's job is for the space's owners to stop."""
    job = jobs.find_as(session, caller, job_id, "member")
    return job if job.user == caller.name else jobs.find_as(session, caller, job_id, "owner")
