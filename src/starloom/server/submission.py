"""Accepting a job: one key is one job, and what is wrong is refused before a worker starts."""

import secrets

from sqlalchemy.orm import Session

from starloom.errors import NotFoundError, SpecError
from starloom.server import jobs, versions
from starloom.server.catalog import Catalog
from starloom.server.tables import Job, SnapshotRow, Space, Version
from starloom.spec.api import DEFAULT_SPACE, JobRequest, TaskOwner
from starloom.spec.job import Resources
from starloom.spec.work import Failure, Predict, Train, Work, score_columns, snapshot_ids


def submit(session: Session, catalog: Catalog, request: JobRequest) -> Job:
    job = session.query(Job).filter_by(key=request.key).one_or_none()
    if job is None:
        job = _create(session, request)
    elif _is_retry_after_mishap(job, request):
        job.state, job.failure, job.ended = "queued", None, None
    if job.is_active:
        job.owner, job.deadline, job.released = request.owner, request.deadline, None
        job.sealed_access = catalog.seal(request.access)
    session.add(job)
    session.flush()
    return job


def _is_retry_after_mishap(job: Job, request: JobRequest) -> bool:
    """Airflow's next try goes on from the job's checkpoint, unless it would fail in the same way."""
    return (
        not job.is_active
        and job.failure is not None
        and job.failure.is_transient
        and isinstance(job.owner, TaskOwner)
        and isinstance(request.owner, TaskOwner)
        and request.owner.try_number > job.owner.try_number
    )


def _create(session: Session, request: JobRequest) -> Job:
    for snapshot in snapshot_ids(request.work):
        if session.get(SnapshotRow, snapshot) is None:
            raise NotFoundError(f'There is no snapshot "{snapshot}". Pin the samples first.')
    work, base = _pin_base(session, request.work)
    if isinstance(request.owner, TaskOwner):
        for other in jobs.active(session):
            if isinstance(other.owner, TaskOwner) and other.owner.instance == request.owner.instance:
                jobs.stop(other, Failure(cause="cancel", message="Its task was cleared, and has a new job."))
    return Job(
        key=request.key,
        uid=secrets.token_hex(4),
        state="queued",
        space=DEFAULT_SPACE,
        store=session.get_one(Space, DEFAULT_SPACE).store,
        base_id=base.job_id if base else None,
        work=work,
        resources=request.resources or (work.spec.resources if isinstance(work, Train) else Resources()),
        code=request.code,
    )


def _pin_base(session: Session, work: Work) -> tuple[Work, Version | None]:
    """Replace a name that may move, such as "news-ctr", with the version that it means now."""
    if not isinstance(work, Train):
        base = versions.find(session, work.model)
        if isinstance(work, Predict):
            if any(
                file.url == work.output for file in session.get_one(SnapshotRow, work.samples).content.files
            ):
                raise SpecError(
                    f"output: {work.output} is one of the input files. Write the scores to another."
                )
            columns = [*work.keep, *score_columns(base.job.spec)]
            if twice := {name for name in columns if columns.count(name) > 1}:
                raise SpecError(f'keep: the output would have two columns named "{min(twice)}".')
        return work.model_copy(update={"model": base.label}), base
    spec = work.spec
    spec.check_validation(work.validation is not None)
    if spec.training.parent is None:
        return work, None
    try:
        base = versions.find(session, spec.training.parent)
    except NotFoundError as error:
        raise SpecError(f"training.parent: {error}") from None
    inherited = base.job.spec.structure()
    for key, value in spec.structure().items():
        if value != inherited[key]:
            raise SpecError(f"{key}: this differs from the parent {base.label}, whose weights would not fit.")
    training = spec.training.model_copy(update={"parent": base.label})
    return work.model_copy(update={"spec": spec.model_copy(update={"training": training})}), base
