"""Jobs that never end by themselves: keeping one of each alive, and publishing a stream's checkpoints."""

from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from starloom.errors import ConflictError
from starloom.server import checkpoints, versions
from starloom.server.tables import CheckpointRow, Job, Version, now
from starloom.spec.api import DagOwner
from starloom.spec.gate import Gate
from starloom.spec.job import Spec
from starloom.spec.manifest import Position
from starloom.spec.stream import Offsets
from starloom.spec.work import PredictStream, Standing, TrainStream, Work


def group_of(space: str, work: Work) -> str:
    """The consumer group, unless the user names one."""
    if isinstance(work, PredictStream):
        return work.requests.group or f"starloom.{space}.{work.requests.topic}.{work.scores}"
    return f"starloom.{space}.{work.spec.name}" if isinstance(work, TrainStream) else "starloom"


def rivals(job: Job, active: Sequence[Job]) -> list[Job]:
    """The other jobs that must not run beside it: those of its task, its model's stream, or its group."""

    def is_rival(other: Job) -> bool:
        if isinstance(job.owner, DagOwner) and other.owner == job.owner:
            return True
        return other.kind == job.kind and group_of(job.space, other.work) == group_of(job.space, job.work)

    standing = (other for other in active if isinstance(other.work, Standing) and other.space == job.space)
    return [other for other in standing if other is not job and is_rival(other)]


def check_own(job: Job, rival: Job) -> None:
    if (rival.user, rival.owner) != (job.user, job.owner):
        raise ConflictError(f"Job {rival.id}, of {rival.owner}, already runs this stream. Stop that first.")


def predecessor(session: Session, job: Job) -> Job | None:
    """The last job of the same task."""
    if not isinstance(job.owner, DagOwner):
        return None
    alike = select(Job).filter_by(space=job.space, subject=job.subject, kind=job.kind)
    last = session.scalar(alike.order_by(Job.id.desc()).limit(1))
    return last if last and last.owner == job.owner else None


def last_version(session: Session, space: str, name: str) -> Version | None:
    return session.scalar(versions.newest(space, name).filter_by(origin="stream").limit(1))


def find_parent(session: Session, space: str, spec: Spec) -> Version | None:
    """The model's last stream version, unless `training.parent` has been changed since."""
    named = spec.training.parent
    parent = last_version(session, space, spec.name)
    if named and not (parent and parent.job.spec.training.parent == named):
        parent = versions.use(versions.find(session, space, named))
    if parent:
        spec.check_continues(parent.job.spec, parent.label)
    return parent


def bind(session: Session, job: Job) -> None:
    """Before a training job's first attempt, when the job before it has ended."""
    parent = find_parent(session, job.space, job.spec)
    job.base = parent and versions.use(parent)


def offsets_for(session: Session, job: Job) -> Offsets:
    """Where the model's earlier jobs left the job's topic."""
    assert isinstance(job.work, TrainStream)
    theirs = (
        versions.newest(job.space, job.subject).filter_by(origin="stream").where(Version.job_id != job.id)
    )
    topic = Job.work["spec"]["stream"]["topic"].as_string()
    last = session.scalar(
        theirs.join(Job, Job.id == Version.job_id).where(topic == job.work.stream.topic).limit(1)
    )
    return (last and last.offsets) or {}


def revise(session: Session, job: Job, row: CheckpointRow, position: Position) -> bool:
    """Make a stream's newest checkpoint a revision of the version that is open, or of a new one.

    Checkpoints that fail the gate go to a version of their own, which is not published. Gives whether
    a version was made.
    """
    assert isinstance(job.work, TrainStream)
    objections = Gate(job.work.gate).objections(position.metrics)
    job.waiting_for = f"It is not publishing: {'; '.join(objections)}." if objections else None
    session.flush()
    fields = {
        "checkpoint_id": row.id,
        "metrics": position.metrics,
        "offsets": position.offsets,
        "samples": position.offset,
    }
    version, age = versions.made_by(session, job), timedelta(seconds=job.work.stream.version_every)
    if (
        version
        and version.is_open
        and now() - version.created < age
        and not (objections and version.published)
    ):
        for name, value in fields.items():
            setattr(version, name, value)
        version.revision, version.as_of = version.revision + 1, now()
        versions.announce(session, job.space, job.subject)
    else:
        if version:
            version.is_open = False
        version = versions.create(
            session, job, version or job.base, None, origin="stream", is_open=True, **fields
        )
    versions.judge(session, version, objections)
    return version.revision == 1


def close(session: Session, job: Job) -> None:
    if version := versions.made_by(session, job):
        version.is_open = False
    checkpoints.release(session, job)
