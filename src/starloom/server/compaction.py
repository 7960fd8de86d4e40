"""Choosing the deltas that are written out whole, and putting the result in their place."""

import secrets
from collections.abc import Iterator
from datetime import timedelta

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from starloom.server import versions
from starloom.server.tables import CheckpointRow, Job, Version, now
from starloom.spec.api import ACTIVE_STATES, UserOwner
from starloom.spec.people import ADMIN
from starloom.spec.resources import Resources
from starloom.spec.work import Compact

_DELTAS = {"offline": 24, "interval": 24, "stream": 300}
#: Deltas are also compacted once they are this many times their base, and this large.
_BULK_FACTOR, _BULK_BYTES = 4, 2**30
_BACK_OFF = timedelta(minutes=10)


def submit_due(session: Session) -> None:
    """One job at a time for each model, the oldest version first, which shortens the later ones too."""
    if not (due := list(_due(session))):
        return
    compactions = select(Job.space, Job.subject).filter_by(kind="compact")
    recently_failed = Job.failure.is_not(None) & (Job.ended > now() - _BACK_OFF)
    busy = set(map(tuple, session.execute(compactions.where(Job.state.in_(ACTIVE_STATES) | recently_failed))))
    for version in due:
        if (version.space, version.name) not in busy:
            busy.add((version.space, version.name))
            session.add(_job_for(version))


def _due(session: Session) -> Iterator[Version]:
    row = CheckpointRow
    is_delta = row.base_id > 0  # unlike IS NOT NULL, this reads only the deltas' part of the index
    layers = select(row.id, row.base_id, row.size).where(
        is_delta | row.id.in_(select(row.base_id).where(is_delta))
    )
    live = {id_: (base_id, size) for id_, base_id, size in session.execute(layers)}
    deltas = select(Version).where(Version.checkpoint_id.in_(select(row.id).where(is_delta)))
    for version in session.scalars(deltas.order_by(Version.id)).all():
        assert version.checkpoint_id
        (below, size), count, bulk = live[version.checkpoint_id], 0, 0
        while below:
            count, bulk, (below, size) = count + 1, bulk + size, live[below]
        # Nothing will be added to a stream's closed version, which may be kept for days.
        factor = 1 if version.origin == "stream" and not version.is_open else _BULK_FACTOR
        most = version.job.spec.checkpoints.compact_after or _DELTAS[version.origin]
        if count >= most or bulk > max(factor * size, _BULK_BYTES):
            yield version


def _job_for(version: Version) -> Job:
    work = Compact(spec=version.job.spec, checkpoint=version.checkpoint_id)
    return Job(
        key=f"compact-{secrets.token_hex(8)}",
        space=version.space,
        store=version.job.store,
        user=ADMIN,
        owner=UserOwner(name="starloom"),
        kind=work.kind,
        subject=version.name,
        work=work,
        resources=Resources(threads=1),
        code={},
    )


def replace(session: Session, work: Compact, whole: CheckpointRow) -> None:
    delta = session.get_one(CheckpointRow, work.checkpoint)
    whole.identity = delta.identity
    session.execute(update(CheckpointRow).filter_by(base_id=delta.id).values(base_id=whole.id))
    session.execute(update(Version).filter_by(checkpoint_id=delta.id).values(checkpoint_id=whole.id))
    versions.announce(session, whole.job.space)
