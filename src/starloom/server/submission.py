"""Accepting a job: one key is one job, and what is wrong is refused before a worker starts."""

import hashlib
import json
from itertools import islice
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from starloom.errors import ConflictError, ForbiddenError, NotFoundError, SpecError
from starloom.server import intervals, jobs, mounts, rebuilding, snapshots, stores, streams, versions
from starloom.server.catalog import Catalog
from starloom.server.lineage import Lineage
from starloom.server.people import Caller
from starloom.server.tables import Job, Reading, SnapshotRow, Space, Version
from starloom.spec import locations
from starloom.spec.access import Access
from starloom.spec.api import ACTIVE_STATES, DagOwner, JobRequest, Owner, TaskOwner, UserOwner
from starloom.spec.gate import Gate, check_interval_spec
from starloom.spec.kinds import AnySpec, as_feed, title_of
from starloom.spec.lineage import Interval
from starloom.spec.people import ADMIN
from starloom.spec.work import (
    Compact,
    Evaluate,
    Failure,
    OwnSpec,
    Predict,
    PredictStream,
    Run,
    Stage,
    Standing,
    Train,
    TrainStream,
    TrainSupervised,
    Versioned,
    Work,
    outputs_of,
    score_columns,
    snapshot_ids,
    subscription_of,
)


def submit(session: Session, catalog: Catalog, caller: Caller, space: str, request: JobRequest) -> Job:
    job = session.query(Job).filter_by(key=request.key).one_or_none()
    if job is None:
        job = _create(session, catalog, caller, space, request)
    elif (job.user, job.space) != (caller.name, space):
        raise ConflictError(
            "Another user's or another space's job has this key. Clear the task to start a new one."
        )
    elif job.request_sha256 not in (None, _sha256_of(request)):
        raise ConflictError(f"Job {job.id} has this key, and was asked for other work or other files.")
    elif _is_retry_after_mishap(job, request):
        job.state, job.failure, job.ended = "queued", None, None
    if job.is_active:
        job.owner, job.deadline, job.released = _owner(caller, request), request.deadline, None
        job.sealed_access = catalog.seal(request.access)
    session.add(job)
    session.flush()
    return job


def rebuild(
    session: Session, catalog: Catalog, caller: Caller, lineage: Lineage, access: Access
) -> list[Job]:
    """Train each stale interval again on the files that it saw. Gives the jobs that do so, in order."""
    found: list[Job] = []
    for old, underway in rebuilding.wanted(lineage, jobs.active(session)):
        before = found[-1] if found else None
        found.append(
            underway
            or submit(
                session,
                catalog,
                caller,
                lineage.space,
                rebuilding.repeat(lineage, old, before, caller.name, access),
            )
        )
    return found


def _sha256_of(request: JobRequest) -> str | None:
    """None for a task's, whose retry reattaches even if the DAG has been edited."""
    asked = [request.work.model_dump(mode="json"), request.code]
    return (
        hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()
        if isinstance(request.owner, UserOwner)
        else None
    )


def _owner(caller: Caller, request: JobRequest) -> Owner:
    is_named = isinstance(request.owner, UserOwner) and caller.name != ADMIN
    return UserOwner(name=caller.name) if is_named else request.owner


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


def _create(session: Session, catalog: Catalog, caller: Caller, space: str, request: JobRequest) -> Job:
    if isinstance(request.work, Compact):
        raise ForbiddenError("Only the server starts a compaction.")
    if isinstance(request.owner, TaskOwner if isinstance(request.work, Standing) else DagOwner):
        raise SpecError("owner: a stream belongs to a DAG or a user, and any other job to a task or a user.")
    if subscription_of(request.work) and "bootstrap.servers" not in request.access.kafka.reveal():
        raise SpecError("No Kafka cluster is named. Give `kafka_conn_id`, or set KAFKA_BOOTSTRAP_SERVERS.")
    pinned = [snapshots.find(session, space, caller.name, id_) for id_ in snapshot_ids(request.work)]
    mounts.resolve(session, caller.name, pinned)
    for output in outputs_of(request.work):
        locations.resolve_output(output, Path("/"))
    named = [file.url for snapshot in pinned for file in snapshot.files]
    stores.refuse_reserved(
        session, caller, [*named, *outputs_of(request.work), *request.access.kafka.files()]
    )
    if isinstance(request.owner, TaskOwner):
        _stop_cleared(session, caller, space, request.owner)
    if isinstance(request.work, Versioned | TrainStream):
        _check_kind(session, space, request.work.spec)
    work, base = _pin_base(session, space, request.work)
    job = Job(
        key=request.key,
        request_sha256=_sha256_of(request),
        state="queued",
        space=space,
        user=caller.name,
        owner=_owner(caller, request),
        reads_drive=any(snapshot.is_from_drive for snapshot in pinned),
        datasets=sorted({label for snapshot in pinned for label in snapshot.datasets}),
        store=session.get_one(Space, space).store,
        base=base,
        kind=work.kind,
        subject=work.spec.name if isinstance(work, OwnSpec) else work.model.partition("@")[0],
        work=work,
        resources=request.resources_wanted,
        code=request.code,
        **request.owner.model_dump(include={"airflow", "dag_id", "task_id", "run_id", "map_index"}),
    )
    job.readings = [Reading(dataset=name) for name in {label.partition("@")[0] for label in job.datasets}]
    if job.interval:
        lineage = Lineage(session, space, job.subject)
        if _rebase_if_newer(lineage, job.interval, job):
            rebuild(session, catalog, caller, lineage, request.access)
        intervals.check(lineage, job.interval, job.spec, jobs.active(session))
    return _take_over(session, catalog, job, request.access) if isinstance(work, Standing) else job


def _stop_cleared(session: Session, caller: Caller, space: str, owner: TaskOwner) -> None:
    for other in jobs.active(session):
        is_callers = (other.user, other.space) == (caller.name, space)
        if is_callers and isinstance(other.owner, TaskOwner) and other.owner.instance == owner.instance:
            jobs.stop(other, Failure(cause="cancel", message="Its task was cleared, and has a new job."))


def _rebase_if_newer(lineage: Lineage, interval: Interval, job: Job) -> bool:
    lineage.open(interval)
    latest = lineage.base_before()
    if interval.base is None or latest is None:
        return False
    base, end = lineage.find_base(interval.base, interval.base_end)
    if end <= latest.end:
        return False
    job.spec.check_continues(base.job.spec, base.label)
    lineage.rebase(base, end)
    return True


def _take_over(session: Session, catalog: Catalog, job: Job, access: Access) -> Job:
    """The job that already does just this, or else the new one, which starts when that has stopped."""
    for rival in streams.rivals(job, jobs.active(session)):
        if rival.failure:
            continue
        streams.check_own(job, rival)
        is_same = (rival.work, rival.resources, rival.code) == (job.work, job.resources, job.code)
        if is_same and catalog.unseal(Access, rival.sealed_access) == access:
            return rival
        if isinstance(job.work, TrainStream) and job.spec.training.parent in (
            None,
            rival.spec.training.parent,
        ):
            job.spec.check_continues(rival.spec, f"of job {rival.id}")
        jobs.stop(
            rival,
            Failure(cause="cancel", message="Its spec or its connections changed, and a new job takes over."),
        )
    job.replaces = last.id if (last := streams.predecessor(session, job)) else None
    return job


def _check_kind(session: Session, space: str, spec: AnySpec) -> None:
    """Lineages, streams and predictors follow a name, so all its versions must be of one kind."""
    making = select(Job).filter_by(space=space, subject=spec.name).where(Job.state.in_(ACTIVE_STATES))
    made = (
        select(Job)
        .join(Version, Version.job_id == Job.id)
        .where(Version.space == space, Version.name == spec.name)
    )
    underway = (job for job in session.scalars(making) if isinstance(job.work, Versioned | TrainStream))
    for job in (*islice(underway, 1), *session.scalars(made.limit(1))):
        if type(job.any_spec) is not type(spec):
            raise SpecError(f'name: "{spec.name}" is {title_of(job.any_spec)}, and this is {title_of(spec)}.')


def _pin_base(session: Session, space: str, work: Work) -> tuple[Work, Version | None]:
    """Replace a name that may move, such as "news-ctr", with the version that it means now."""
    if isinstance(work, Stage | Compact | Run):
        return work, None
    if isinstance(work, TrainStream):
        Gate(work.gate).check_metrics(work.spec)
        return work, streams.find_parent(session, space, work.spec)  # which is kept while the job waits
    if isinstance(work, Train | TrainSupervised):
        return _pin_parent(session, space, work)
    base = versions.find(session, space, work.model)
    if isinstance(work, Predict | PredictStream):
        as_feed(base.job.any_spec)
    if isinstance(work, Evaluate) and isinstance(base.job.work, Run):
        raise SpecError(f"{base.label} is what a command saved, so only a command can evaluate it.")
    if isinstance(work, PredictStream) and "@" not in work.model:
        return work, None
    if isinstance(work, Predict):
        if any(file.url == work.output for file in session.get_one(SnapshotRow, work.samples).content.files):
            raise SpecError(f"output: {work.output} is one of the input files. Write the scores to another.")
        columns = [*work.keep, *score_columns(base.job.spec)]
        if twice := {name for name in columns if columns.count(name) > 1}:
            raise SpecError(f'keep: the output would have two columns named "{min(twice)}".')
    return work.model_copy(update={"model": base.label}), versions.use(base)


def _pin_parent(session: Session, space: str, work: Train | TrainSupervised) -> tuple[Work, Version | None]:
    spec = work.spec
    spec.check_validation(work.validation is not None)
    if isinstance(work, Train) and work.interval:
        check_interval_spec(work.spec, work.interval.gate, is_validated=work.validation is not None)
        return work.model_copy(update={"data_end": work.interval.end}), None
    if spec.training.parent is None:
        return work, None
    try:
        base = versions.use(versions.find(session, space, spec.training.parent))
    except NotFoundError as error:
        raise SpecError(f"training.parent: {error}") from None
    if type(theirs := base.job.any_spec) is not type(spec):
        raise SpecError(f"training.parent: {base.label} is {title_of(theirs)}, and this is {title_of(spec)}.")
    if isinstance(work, Train):
        work.spec.check_continues(base.job.spec, base.label)
    training = spec.training.model_copy(update={"parent": base.label})
    return work.model_copy(update={"spec": spec.model_copy(update={"training": training})}), base
