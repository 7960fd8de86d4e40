"""Each user's drive: paths in the catalog that name uploaded blobs."""

import secrets
from datetime import timedelta
from typing import BinaryIO

from sqlalchemy import Select, func, or_, select
from sqlalchemy.orm import Session

from starloom.errors import NotFoundError
from starloom.server.catalog import Catalog
from starloom.server.tables import Blob, DriveFile, DriveStore, now
from starloom.spec.snapshot import File
from starloom.storage.store import changed
from starloom.storage.stores import COMMAND_PATIENCE


def put(catalog: Catalog, user: str, path: str, content: BinaryIO, size: int) -> File:
    # Recorded first, as due to expire, so that an upload that breaks off is swept away.
    with catalog.transaction() as session:
        store = session.scalars(select(DriveStore).order_by(DriveStore.chosen.desc()).limit(1)).one()
        catalog.check_lasting(store, "starloom drive set-store")
        session.add(
            blob := Blob(
                name=secrets.token_hex(16), store=store, size=size, expired=now() + timedelta(days=1)
            )
        )
    catalog.open_store(store, COMMAND_PATIENCE).write(blob.file.url, content)
    with catalog.transaction() as session:
        blob = session.get_one(Blob, blob.name)
        blob.expired = None
        if entry := session.get(DriveFile, (user, path)):
            _let_go(entry.blob)
        return session.merge(DriveFile(user=user, path=path, blob_name=blob.name, blob=blob)).file


def below(user: str, path: str | None) -> Select[DriveFile]:
    """The file at a path and those in the folder there, or all without a path."""
    query = select(DriveFile).where(DriveFile.user == user)
    if path:
        # Not LIKE, which in SQLite ignores case.
        query = query.where(
            or_(DriveFile.path == path, func.substr(DriveFile.path, 1, len(path) + 1) == f"{path}/")
        )
    return query


def find(session: Session, user: str, path: str) -> DriveFile:
    if entry := session.get(DriveFile, (user, path)):
        return entry
    raise NotFoundError(f"drive://{path} does not exist.")


def blob_of(session: Session, user: str, pinned: File) -> Blob:
    entry = session.get(DriveFile, (user, pinned.url.removeprefix("drive://")))
    if entry is None or entry.file != pinned:
        raise changed(pinned)
    return entry.blob


def remove(session: Session, user: str, path: str) -> int:
    entries = session.scalars(below(user, path)).all()
    for entry in entries:
        _let_go(entry.blob)
        session.delete(entry)
    return len(entries)


def _let_go(blob: Blob) -> None:
    blob.expired = None if blob.in_dataset else now()
