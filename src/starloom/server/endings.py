"""What follows from an attempt's end: a version, another attempt, or a failed job."""

from contextlib import suppress

from sqlalchemy.orm import Session

from starloom.errors import ConflictError
from starloom.server import checkpoints, compaction, intervals, jobs, retention, snapshots, versions
from starloom.server.lineage import Lineage
from starloom.server.tables import CheckpointRow, Job, now
from starloom.spec.manifest import manifest_path
from starloom.spec.snapshot import Snapshot
from starloom.spec.work import Checkpointed, Compact, Failure, Outcome, Result, Stage, Versioned

_NOT_STORED = Failure(cause="crash", message="The last checkpoint is not in the store as it was written.")


def conclude(session: Session, job: Job, outcome: Outcome, written: int) -> None:
    """`written` is how many manifests the workers said that they had committed."""
    attempt, result, failure = job.attempts[-1], outcome.result, outcome.failure
    row = None
    if isinstance(job.work, Checkpointed):
        # Workers may have left parts of two more checkpoints than that.
        for number in range(attempt.manifests + 1, max(attempt.manifests, written) + 3):
            checkpoints.abandon(session, job, manifest_path(attempt.number, number))
        if result and (ref := result.checkpoint):
            held = checkpoints.held_by(session, job)
            row = next((each for each in held if (each.url, each.sha256) == (ref.url, ref.sha256)), None)
            failure = None if row else _NOT_STORED
    if failure is None and job.interval:
        try:
            Lineage(session, job.space, job.subject).check_fits(job.interval)
        except ConflictError as error:
            failure = Failure(cause="input", message=str(error))
    if attempt.eviction and failure and failure.cause in ("stopped", "crash"):
        failure = Failure(cause="preempted", message=attempt.eviction)
    attempt.ended, attempt.failure, attempt.reads = now(), failure, []
    if job.failure:
        jobs.end(job, "cancelled")
    elif failure is None:
        assert result
        _succeed(session, job, result, row)
    elif failure.is_free or (failure.is_mishap and mishaps(job) <= job.resources.restarts):
        job.state, job.waiting_for = "queued", None
    else:
        jobs.fail(job, failure)
        if failure.cause == "check" and job.interval and job.interval.if_broken == "skip":
            with suppress(ConflictError):
                Lineage(session, job.space, job.subject).skip(job.interval, replace=False)
    if isinstance(job.work, Compact):
        checkpoints.release(session, job)


def _succeed(session: Session, job: Job, result: Result, row: CheckpointRow | None) -> None:
    if isinstance(job.work, Stage) and isinstance(result.snapshot, Snapshot):
        staged = snapshots.add(session, job.space, job.user, result.snapshot.files, job.datasets)
        result = result.model_copy(update={"snapshot": staged})
    job.result = result
    jobs.end(job, "succeeded")
    if row and isinstance(job.work, Compact):
        compaction.replace(session, job.work, row)
    elif row and isinstance(job.work, Versioned):
        version = versions.create(
            session,
            job,
            job.base,
            job.work.data_end,
            origin="interval" if job.interval else "offline",
            checkpoint_id=row.id,
            samples=result.samples,
            metrics=result.metrics,
        )
        checkpoints.release(session, job)
        if job.interval:
            intervals.commit(session, job, version)
            retention.expire_versions(session, job.space, job.subject, job.spec.checkpoints.keep_versions)


def mishaps(job: Job) -> int:
    """How often it has crashed or been evicted since it last made progress."""
    crashes = 0
    for attempt in reversed(job.attempts):
        crashes += attempt.failure is not None and attempt.failure.is_mishap
        # Once a predictor has scored, its group's offsets are its checkpoint.
        if attempt.manifests or (job.kind == "predict_stream" and attempt.progress and attempt.progress.done):
            break
    return crashes
