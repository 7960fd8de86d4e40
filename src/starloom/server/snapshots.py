"""Snapshots in the catalog. Each is known only in the spaces that pinned it."""

from sqlalchemy.orm import Session

from starloom.errors import NotFoundError
from starloom.server import datasets
from starloom.server.tables import SnapshotRow, SpaceSnapshot
from starloom.spec.snapshot import Snapshot


def add(session: Session, space: str, snapshot: Snapshot) -> str:
    row = session.get(SnapshotRow, snapshot_id := snapshot.id) or SnapshotRow(
        id=snapshot_id, content=snapshot
    )
    session.merge(SpaceSnapshot(space=space, snapshot_id=snapshot_id, snapshot=row))
    return snapshot_id


def find(session: Session, space: str, user: str, snapshot_id: str) -> Snapshot:
    """A dataset's file names are for those who may read it, even within a space."""
    if (link := session.get(SpaceSnapshot, (space, snapshot_id))) is None:
        raise NotFoundError(
            f'There is no snapshot "{snapshot_id}" in space "{space}". Pin the samples first.'
        )
    for label in link.snapshot.content.datasets:
        datasets.find_version(session, user, label)
    return link.snapshot.content
