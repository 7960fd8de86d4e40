"""Deleting checkpoints and uploads that the catalog no longer reaches. Nothing else deletes them."""

import logging
from datetime import timedelta

from sqlalchemy import inspect, select

from starloom.errors import StarloomError
from starloom.server.catalog import Catalog
from starloom.server.tables import Base, Blob, CheckpointRow, Job, StoreColumns, now
from starloom.spec import locations

log = logging.getLogger(__name__)


def expire(job: Job) -> None:
    """Mark what a job no longer needs: all but its version or, without one, its last few."""
    live = [row for row in job.checkpoints if not row.expired]
    if job.version:
        needed: set[str | None] = {job.version.path}
    else:
        needed = {path for row in live[-job.spec.checkpoints.keep :] for path in (row.path, row.best_path)}
    for row in live:
        if row.path not in needed:
            row.expired = now()


def sweep(catalog: Catalog, grace: timedelta) -> None:
    """Delete what expired longer ago than `grace`, which a replay that is loading it may need."""
    due: list[tuple[Base, StoreColumns, str]] = []
    with catalog.transaction() as session:
        rows = session.scalars(select(CheckpointRow).where(CheckpointRow.expired < now() - grace))
        due += [
            (row, row.job.store, locations.parent(locations.join(row.job.folder, row.path))) for row in rows
        ]
        blobs = session.scalars(select(Blob).where(Blob.expired < now() - grace))
        due += [(blob, blob.store, blob.file.url) for blob in blobs]
    failing = set()
    for expired, store, url in due:
        if store.url in failing:
            continue
        try:
            catalog.open_store(store).remove(url)
        except StarloomError as error:
            log.warning("What has expired will be deleted later: %s", error)
            failing.add(store.url)
            continue
        with catalog.transaction() as session:
            session.delete(session.get_one(type(expired), inspect(expired).identity))
