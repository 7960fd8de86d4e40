"""The jobs of a lineage: when each may start, from which parent, and what its ending changes."""

from collections import defaultdict, deque
from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import groupby

from sqlalchemy import select
from sqlalchemy.orm import Session

from starloom.errors import ConflictError, StarloomError
from starloom.server import checkpoints, versions
from starloom.server.lineage import Lineage
from starloom.server.tables import CheckpointRow, Job, Link, Version, now
from starloom.spec.api import TaskOwner
from starloom.spec.gate import Gate
from starloom.spec.job import Spec
from starloom.spec.lineage import Gap, Interval, moment
from starloom.spec.work import Failure, snapshot_ids


def check(lineage: Lineage, interval: Interval, spec: Spec, others: Sequence[Job]) -> None:
    """Refuse at once what would be refused when the job's turn comes."""
    lineage.check_fits(interval)
    if interval.start < (begins := lineage.open(interval)):
        raise ConflictError(
            f'The lineage of "{lineage.name}" begins at {moment(begins)}, after {moment(interval.start)}.'
        )
    earlier = False
    for job in others:
        if (
            (theirs := job.interval)
            and (job.space, job.subject) == (lineage.space, lineage.name)
            and not job.failure
        ):
            earlier |= theirs.end <= interval.start
            if (
                theirs.start < interval.end
                and theirs.end > interval.start
                and _bounds(theirs) != _bounds(interval)
            ):
                raise ConflictError(f"The interval from {interval} overlaps that of job {job.id}, {theirs}.")
    if not earlier and (heir := lineage.heir(interval.start)) and not heir.stale:
        _check_parent(heir, spec)


def hold_back(session: Session, active: Sequence[Job]) -> dict[Job, str | Failure]:
    """Why each queued job cannot start, for now or at all. The others are given their parents."""
    found: dict[Job, str | Failure] = {}
    in_order = sorted(
        (job for job in active if job.interval), key=lambda job: (_model(job), _of(job).start, job.id)
    )
    for model, jobs in groupby(in_order, _model):
        lineage = Lineage(session, *model)
        runs = defaultdict(list)
        for job in jobs:
            runs[lineage.base_before(_of(job).start)].append(job)
        for run in runs.values():
            found |= _hold_back_run(lineage, run)
    return found


def _hold_back_run(lineage: Lineage, jobs: list[Job]) -> dict[Job, str | Failure]:
    """Jobs that descend from one base go in order, since each changes what follows it."""
    found: dict[Job, str | Failure] = {}
    gaps: dict[Job, datetime] = {}
    rest = deque(jobs)
    while rest and rest[0].state == "queued":
        try:
            lacking = _bind(lineage, rest[0])
        except StarloomError as error:
            found[rest.popleft()] = Failure(cause="input", message=str(error))
            continue
        if lacking is None:
            break
        if lineage.heir(_of(rest[0]).start):  # a rerun that waits for a stale parent holds up no other
            gaps[rest.popleft()] = lacking
        else:
            gaps |= dict.fromkeys(rest, lacking)
            rest.clear()
    for job in rest:
        job.gap = None
        if job.state == "queued" and job is not rest[0]:
            found[job] = f"It waits for job {rest[0].id}, which trains on {_of(rest[0])}."
    return found | _note_gaps(lineage, {job: start for job, start in gaps.items() if job.state == "queued"})


def _note_gaps(lineage: Lineage, gaps: dict[Job, datetime]) -> dict[Job, str | Failure]:
    found: dict[Job, str | Failure] = {}
    reasons = {start: _describe_gap(lineage, start) for start in set(gaps.values())}
    of_tasks = [job for job in gaps if isinstance(job.owner, TaskOwner)]
    for job, start in gaps.items():
        if not (job.gap and job.gap_since and job.gap.start == start):
            job.gap_since = now()
        job.gap, found[job] = Gap(start=start, is_last=[job] == of_tasks[-1:]), reasons[start]
        if now() - job.gap_since > timedelta(seconds=_of(job).patience):
            found[job] = Failure(cause="timeout", message=f"Its patience ran out. {reasons[start]}")
    return found


def _bind(lineage: Lineage, job: Job) -> datetime | None:
    """Give a job its parent, or say where the first interval that is needed begins."""
    interval = _of(job)
    heir = lineage.heir(interval.start)
    # A new interval goes on from a stale parent, so that the model stays fresh. A rerun is there to be right.
    if heir is None or (heir.stale and lineage.at(interval.end)):
        return lineage.sound_until(interval.start, ignoring_stale=heir is None)
    lineage.check_fits(interval)
    _check_parent(heir, job.spec)
    if heir.version and heir.start and snapshot_ids(heir.version.job.work)[0] == snapshot_ids(job.work)[0]:
        raise ConflictError(
            f"Its samples are the very files that its parent, {heir.version.label}, was trained on."
        )
    if job.base is not heir.version:
        job.base = heir.version
        checkpoints.release(lineage.session, job)
    return None


def _check_parent(heir: Link, spec: Spec) -> None:
    if parent := heir.version:
        if parent.checkpoint_id is None:
            raise ConflictError(
                f"Its parent, {parent.label}, has expired (checkpoints.keep_versions), so this interval "
                "cannot be trained again. Rebase the lineage on an offline version."
            )
        spec.check_continues(parent.job.spec, parent.label)


def _describe_gap(lineage: Lineage, start: datetime) -> str:
    if any(link.start == start and link.stale for link in lineage.after(start)):
        return (
            f"It waits for the stale interval from {moment(start)} to be trained again. "
            f"Clear its task, or run `starloom models rebuild {lineage.name}`."
        )
    return (
        f"It waits for the interval from {moment(start)}, which no job is training. Run that, or leave it "
        f"out with `starloom models skip {lineage.name} {start.isoformat()} END`."
    )


def commit(session: Session, job: Job, version: Version) -> None:
    """In the transaction that makes the version."""
    interval, lineage = _of(job), Lineage(session, *_model(job))
    objections = Gate(interval.gate).objections(version.metrics)
    versions.judge(session, version, objections)
    lineage.record(interval, "refused" if objections and not interval.inherit_refused else "trained", version)
    # Jobs that failed at this interval have no more use for their checkpoints, which keep their parents'.
    holders = select(Job).where(Job.id.in_(select(CheckpointRow.job_id).filter_by(held=True)))
    for other in session.scalars(holders.filter_by(subject=job.subject, space=job.space)).all():
        if not other.is_active and other.interval and other.interval.end == interval.end:
            checkpoints.release(session, other)


def _of(job: Job) -> Interval:
    assert job.interval
    return job.interval


def _model(job: Job) -> tuple[str, str]:
    return job.space, job.subject


def _bounds(interval: Interval) -> tuple[datetime, datetime]:
    return interval.start, interval.end
