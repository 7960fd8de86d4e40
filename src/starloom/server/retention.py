"""Deleting checkpoints that the catalog no longer reaches. Nothing else deletes from a store."""

import logging
from datetime import timedelta

from sqlalchemy import delete, select

from starloom.errors import StarloomError
from starloom.server.catalog import Catalog
from starloom.server.tables import CheckpointRow, Job, now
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
    with catalog.transaction() as session:
        due = [
            (row.id, row.job.store, locations.parent(locations.join(row.job.folder, row.path)))
            for row in session.scalars(select(CheckpointRow).where(CheckpointRow.expired < now() - grace))
        ]
    failing = set()
    for row_id, store, folder in due:
        if store.id in failing:
            continue
        try:
            catalog.open_store(store).remove(folder)
        except StarloomError as error:
            log.warning("An expired checkpoint will be deleted later: %s", error)
            failing.add(store.id)
            continue
        with catalog.transaction() as session:
            session.execute(delete(CheckpointRow).where(CheckpointRow.id == row_id))
