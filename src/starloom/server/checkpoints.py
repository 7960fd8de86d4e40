"""Checkpoints in the catalog: each delta knows what it changes, down to a whole one."""

from sqlalchemy import literal, select
from sqlalchemy.orm import Session

from starloom.errors import DamagedError
from starloom.server.tables import CheckpointRow, Job, now
from starloom.spec.manifest import CheckpointRef, Layer, Manifest


def chain(session: Session, checkpoint_id: int) -> list[CheckpointRow]:
    """The whole checkpoint at the bottom, each delta in turn, and this one."""
    row = CheckpointRow
    down = (
        select(row.id, row.base_id, literal(0).label("depth"))
        .where(row.id == checkpoint_id)
        .cte(recursive=True)
    )
    down = down.union_all(select(row.id, row.base_id, down.c.depth + 1).join(down, row.id == down.c.base_id))
    return list(session.scalars(select(row).join(down, row.id == down.c.id).order_by(down.c.depth.desc())))


def ref_of(rows: list[CheckpointRow]) -> CheckpointRef:
    *beneath, top = (
        Layer(url=row.url, sha256=row.sha256, stands_for=None if row.identity == row.sha256 else row.identity)
        for row in rows
    )
    return CheckpointRef(**dict(top), beneath=beneath)


def held_by(session: Session, job: Job) -> list[CheckpointRow]:
    """The newest first."""
    query = select(CheckpointRow).filter_by(job_id=job.id, held=True)
    return list(session.scalars(query.order_by(CheckpointRow.id.desc())))


def release(session: Session, job: Job) -> None:
    """The job will not resume."""
    for row in held_by(session, job):
        row.held = False


def accept(session: Session, job: Job, ref: CheckpointRef, manifest: Manifest) -> CheckpointRow:
    """Record a job's newest checkpoint, and let go of those that it no longer needs to resume from."""
    row = CheckpointRow(
        job=job,
        path=ref.path,
        sha256=ref.sha256,
        identity=ref.sha256,
        base_id=_find(session, job, manifest.follows).id if manifest.follows else None,
        size=sum(part.size for part in manifest.parts),
        best_path=ref.best(manifest.position).path,
        held=True,
    )
    session.add(row)
    held = held_by(session, job)
    needed = {path for each in held[: job.any_spec.checkpoints.keep] for path in (each.path, each.best_path)}
    for each in held:
        each.held = each.path in needed
    return row


def abandon(session: Session, job: Job, path: str) -> None:
    """Have whatever is there deleted."""
    session.add(CheckpointRow(job=job, path=path, expired=now()))


def _find(session: Session, job: Job, identity: str) -> CheckpointRow:
    """Equal jobs write equal manifests, so there may be several. A compacted one is best."""
    query = (
        select(CheckpointRow).filter_by(identity=identity, expired=None).join(Job).filter_by(space=job.space)
    )
    if found := session.scalar(query.order_by(CheckpointRow.base_id.is_not(None), CheckpointRow.id.desc())):
        return found
    raise DamagedError("It wrote a delta of a checkpoint that is not in the catalog.")
