"""Snapshots in the catalog. Each is known only in the spaces that pinned it."""

from sqlalchemy.orm import Session

from starloom.errors import NotFoundError
from starloom.server import datasets
from starloom.server.tables import SnapshotRow, SpaceSnapshot
from starloom.spec.snapshot import File, Snapshot


def add(
    session: Session, space: str, user: str, files: list[File], staged_from: list[str] | None = None
) -> str:
    """The id depends on the files alone, so a staged folder that is pinned again keeps its origin."""
    snapshot = Snapshot(files=files, staged_from=staged_from or [])
    row = session.get(SnapshotRow, snapshot_id := snapshot.id) or SnapshotRow(
        id=snapshot_id, content=snapshot
    )
    if staged_from:
        row.content = snapshot
    private_to = user if snapshot.is_from_drive else None
    session.merge(SpaceSnapshot(space=space, snapshot_id=snapshot_id, snapshot=row, private_to=private_to))
    return snapshot_id


def find(session: Session, space: str, user: str, snapshot_id: str) -> Snapshot:
    """The file names of a dataset or a drive are for those who may read it, even within a space."""
    link = session.get(SpaceSnapshot, (space, snapshot_id))
    if link is None or link.private_to not in (None, user):
        raise NotFoundError(
            f'There is no snapshot "{snapshot_id}" in space "{space}". Pin the samples first.'
        )
    for label in link.snapshot.content.datasets:
        datasets.find_version(session, user, label)
    return link.snapshot.content
