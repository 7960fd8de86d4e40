"""Accepting a job: one key is one job, and what is wrong is refused before a worker starts."""

import secrets
from pathlib import Path

from sqlalchemy.orm import Session

from starloom.errors import ConflictError, NotFoundError, SpecError
from starloom.server import jobs, mounts, snapshots, stores, versions
from starloom.server.catalog import Catalog
from starloom.server.people import Caller
from starloom.server.tables import Job, SnapshotRow, Space, Version
from starloom.spec import locations
from starloom.spec.api import JobRequest, TaskOwner, UserOwner
from starloom.spec.job import Resources
from starloom.spec.people import ADMIN
from starloom.spec.work import Failure, Predict, Stage, Train, Work, output_of, score_columns, snapshot_ids


def submit(session: Session, catalog: Catalog, caller: Caller, space: str, request: JobRequest) -> Job:
    job = session.query(Job).filter_by(key=request.key).one_or_none()
    if job is None:
        job = _create(session, caller, space, request)
    elif (job.user, job.space) != (caller.name, space):
        raise ConflictError(
            "Another user's or another space's job has this key. Clear the task to start a new one."
        )
    elif _is_retry_after_mishap(job, request):
        job.state, job.failure, job.ended = "queued", None, None
    if job.is_active:
        job.owner, job.deadline, job.released = request.owner, request.deadline, None
        if isinstance(request.owner, UserOwner) and caller.name != ADMIN:
            job.owner = UserOwner(name=caller.name)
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


def _create(session: Session, caller: Caller, space: str, request: JobRequest) -> Job:
    pinned = [snapshots.find(session, space, caller.name, id_) for id_ in snapshot_ids(request.work)]
    mounts.resolve(session, caller.name, pinned)
    named = [file.url for snapshot in pinned for file in snapshot.files]
    if output := output_of(request.work):
        locations.resolve_output(output, Path("/"))
        named.append(output)
    stores.refuse_reserved(session, caller, named)
    work, base = _pin_base(session, space, request.work)
    if isinstance(request.owner, TaskOwner):
        for other in jobs.active(session):
            is_callers = (other.user, other.space) == (caller.name, space)
            if (
                is_callers
                and isinstance(other.owner, TaskOwner)
                and other.owner.instance == request.owner.instance
            ):
                jobs.stop(other, Failure(cause="cancel", message="Its task was cleared, and has a new job."))
    return Job(
        key=request.key,
        uid=secrets.token_hex(4),
        state="queued",
        space=space,
        user=caller.name,
        reads_drive=any(snapshot.is_from_drive for snapshot in pinned),
        datasets=sorted({label for snapshot in pinned for label in snapshot.datasets}),
        store=session.get_one(Space, space).store,
        base_id=base.job_id if base else None,
        work=work,
        resources=request.resources or (work.spec.resources if isinstance(work, Train) else Resources()),
        code=request.code,
    )


def _pin_base(session: Session, space: str, work: Work) -> tuple[Work, Version | None]:
    """Replace a name that may move, such as "news-ctr", with the version that it means now."""
    if isinstance(work, Stage):
        return work, None
    if not isinstance(work, Train):
        base = versions.find(session, space, work.model)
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
        base = versions.find(session, space, spec.training.parent)
    except NotFoundError as error:
        raise SpecError(f"training.parent: {error}") from None
    inherited = base.job.spec.structure()
    for key, value in spec.structure().items():
        if value != inherited[key]:
            raise SpecError(f"{key}: this differs from the parent {base.label}, whose weights would not fit.")
    training = spec.training.model_copy(update={"parent": base.label})
    return work.model_copy(update={"spec": spec.model_copy(update={"training": training})}), base
