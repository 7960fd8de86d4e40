"""Jobs in the catalog: finding, stopping and describing them."""

from collections.abc import Sequence
from functools import cache, partial

from sqlalchemy import func, select
from sqlalchemy.orm import Session, joinedload, object_session, selectinload

from starloom.errors import NotFoundError
from starloom.server import datasets, streams
from starloom.server.people import Caller
from starloom.server.tables import Airflow, Attempt, Dataset, Job, Version, now
from starloom.spec.api import ACTIVE_STATES, STARTED_STATES, AttemptView, JobState, JobView, UserOwner
from starloom.spec.people import Role
from starloom.spec.work import Failure, OwnSpec

WITHHELD = "may quote rows of a dataset or a drive, so it is shown only to those who may read them."
#: The causes whose messages hold nothing that workers said.
_WORDLESS = ("cancel", "timeout", "preempted", "eviction", "node", "memory")


def find(session: Session, job_id: int) -> Job:
    if job := session.get(Job, job_id):
        return job
    raise NotFoundError(f"There is no job {job_id}.")


def find_as(session: Session, caller: Caller, job_id: int, role: Role) -> Job:
    """To those outside its space, it does not exist."""
    job = session.get(Job, job_id)
    if job is None or job.space not in caller.roles:
        raise NotFoundError(f"There is no job {job_id}.")
    caller.enter(job.space, role)
    return job


def active(session: Session) -> list[Job]:
    query = select(Job).where(Job.state.in_(ACTIVE_STATES)).order_by(Job.id)
    return list(session.scalars(query.options(selectinload(Job.attempts))))


def started(session: Session) -> list[Job]:
    """Those that have workers, with what the controller reads of them outside a transaction."""
    loaded = selectinload(Job.attempts).immediateload(Attempt.job), joinedload(Job.store)
    return list(session.scalars(select(Job).where(Job.state.in_(STARTED_STATES)).options(*loaded)))


def stop(job: Job, why: Failure) -> None:
    """Cancel a job. One that has workers stays active until the controller has seen them go."""
    if job.is_active and job.failure is None:
        job.failure = why
        if job.state == "queued":
            end(job, "cancelled")


def end(job: Job, state: JobState) -> None:
    job.state, job.ended, job.sealed_access, job.waiting_for, job.gap = state, now(), None, None, None
    job.ready = None
    if job.kind == "train_stream" and (session := object_session(job)):
        streams.close(session, job)


def fail(job: Job, why: Failure) -> None:
    """For a job that has no workers."""
    job.failure = why
    end(job, "failed")


def may_see_words(session: Session, caller: Caller, job: Job) -> bool:
    """Whether the caller may read a job's log, tables and images, and its workers' errors."""
    read = (session.get_one(Dataset, label.partition("@")[0]) for label in job.datasets)
    return job.user == caller.name or (
        not job.reads_drive and all(datasets.may_read(session, caller.name, dataset) for dataset in read)
    )


def views(session: Session, caller: Caller, ids: Sequence[int]) -> list[JobView]:
    found = select(Job).where(Job.id.in_(ids)).options(selectinload(Job.attempts))
    by_id = {job.id: job for job in session.scalars(found)}
    latest = select(func.max(Version.id)).where(Version.job_id.in_(ids)).group_by(Version.job_id)
    made = {v.job_id: v.label for v in session.scalars(select(Version).where(Version.id.in_(latest)))}
    watched = set(session.scalars(select(Airflow.url)))
    return [_view(session, caller, by_id[id_], made.get(id_), watched) for id_ in ids]


def view(session: Session, caller: Caller, job: Job) -> JobView:
    return views(session, caller, [job.id])[0]


def _view(session: Session, caller: Caller, job: Job, model: str | None, watched: set[str]) -> JobView:
    may_see = cache(partial(may_see_words, session, caller, job))

    def shown(failure: Failure | None) -> Failure | None:
        if failure is None or failure.cause in _WORDLESS or may_see():
            return failure
        return Failure(cause=failure.cause, message=f"The reason {WITHHELD}")

    last = job.attempts[-1] if job.attempts else None
    stopping = job.has_workers and ((job.failure and job.failure.message) or (last and last.eviction))
    return JobView(
        id=job.id,
        key=job.key,
        space=job.space,
        user=job.user,
        kind=job.work.kind,
        subject=job.subject if isinstance(job.work, OwnSpec) else job.work.model,
        owner=job.owner,
        owner_is_watched=not isinstance(job.owner, UserOwner) and job.owner.airflow in watched,
        state=job.state,
        reason=f"Stopping: {stopping}" if stopping else job.waiting_for,
        gap=job.gap,
        replaces=job.replaces,
        workers=last.layout.workers if last else job.resources.workers,
        priority=job.resources.priority,
        created=job.created,
        ended=job.ended,
        attempts=[
            AttemptView(
                number=a.number,
                started=a.started,
                ended=a.ended,
                failure=shown(a.failure),
                workers=a.layout.workers,
                nodes=sorted(filter(None, a.layout.placement)),
                image=a.layout.image,
                transport=a.progress and a.progress.transport,
            )
            for a in job.attempts
        ],
        progress=last.progress if last and job.has_workers else None,
        result=job.result,
        failure=None if job.is_active else shown(job.failure),
        model=model,
        datasets=job.datasets,
    )
