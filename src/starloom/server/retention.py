"""Deleting checkpoints and uploads that the catalog no longer reaches. Nothing else deletes them."""

import logging
from datetime import timedelta

from sqlalchemy import delete, exists, select, update
from sqlalchemy.orm import Session, aliased

from starloom.errors import StarloomError
from starloom.server import jobs, streams, versions
from starloom.server.catalog import Catalog
from starloom.server.lineage import Lineage
from starloom.server.tables import Attempt, Blob, CheckpointRow, Job, Link, StoreColumns, Version, now
from starloom.spec import locations
from starloom.spec.api import ACTIVE_STATES
from starloom.spec.work import Compact

log = logging.getLogger(__name__)

_DELETED_AT_ONCE = 500


def expire_versions(session: Session, space: str, name: str, keep: int) -> None:
    """Take the checkpoints from a model's older online versions. Their records stay."""
    online = versions.newest(space, name).where(
        Version.origin != "offline", Version.checkpoint_id.is_not(None)
    )
    if not (old := session.scalars(online.offset(keep)).all()):
        return
    lineage = Lineage(session, space, name)
    latest = session.scalars(lineage.links().order_by(Link.end.desc()).limit(keep)).all()
    busy = jobs.active(session)
    # What the next interval, a rebuild, and the jobs that are still waiting would start from.
    starts = [link.end for link in latest[:1]]
    starts += [job.interval.start for job in busy if job.interval and job.subject == name]
    heirs = [heir for heir in map(lineage.heir, starts) if heir]
    heirs += [
        heir
        for link in lineage.stale()
        if link.start and (heir := lineage.heir(link.start)) and not heir.stale
    ]
    needed = {
        *(link.version for link in (*latest, *heirs)),
        # A stream goes on from its own checkpoints, once it has some.
        *(job.base for job in busy if job.kind != "train_stream" or not versions.made_by(session, job)),
        *session.scalars(versions.published(space, name).limit(2)),  # so that there is one to roll back to
        versions.served(session, space, name),
        streams.last_version(session, space, name),
    }
    for version in set(old) - needed:
        version.checkpoint_id = None


def expire_checkpoints(session: Session) -> None:
    """Mark all that no version, resumable job or loading attempt needs, itself or beneath it."""
    row, above = CheckpointRow, aliased(CheckpointRow)
    # Offline versions are kept for good, so only the few checkpoints that are no version's are read.
    loose = select(row).filter_by(expired=None).where(~exists().where(Version.checkpoint_id == row.id))
    bears_version = exists().where(above.base_id == row.id, Version.checkpoint_id == above.id)
    is_held = exists().where(above.identity == row.identity, above.held, above.expired.is_(None))
    live = session.execute(loose.with_only_columns(row.id, row.base_id, bears_version | is_held)).all()
    bases = {id_: base_id for id_, base_id, _ in live}
    wanted: list[int | None] = [id_ for id_, _, is_wanted in live if is_wanted]
    compacting = select(Job.work).filter_by(kind="compact").where(Job.state.in_(ACTIVE_STATES))
    wanted += [work.checkpoint for work in session.scalars(compacting) if isinstance(work, Compact)]
    unreached = set(bases)
    for id_ in wanted:
        while id_ in unreached:
            unreached.remove(id_)
            id_ = bases[id_]
    # These list every layer as it was when the attempt began.
    unreached.difference_update(*session.scalars(select(Attempt.reads).filter_by(ended=None)))
    if unreached:
        session.execute(update(row), [{"id": id_, "expired": now()} for id_ in unreached])


def sweep(catalog: Catalog, grace: timedelta) -> None:
    """Delete what expired longer ago than `grace`, which a predictor or a replay may still be loading."""
    with catalog.transaction() as session:
        expire_checkpoints(session)
        due = select(CheckpointRow).where(CheckpointRow.expired < now() - grace)
        folders = [(row.id, row.job.store, locations.parent(row.url)) for row in session.scalars(due)]
        blobs = [
            (blob.name, blob.store, blob.file.url)
            for blob in session.scalars(select(Blob).where(Blob.expired < now() - grace))
        ]
    failing: set[str] = set()

    def remove(store: StoreColumns, url: str) -> bool:
        try:
            if store.url not in failing:
                catalog.open_store(store).remove(url)
        except StarloomError as error:
            log.warning("What has expired will be deleted later: %s", error)
            failing.add(store.url)
        return store.url not in failing

    for column, found in ((CheckpointRow.id, folders), (Blob.name, blobs)):
        for start in range(0, len(found), _DELETED_AT_ONCE):
            removed = [
                key for key, store, url in found[start : start + _DELETED_AT_ONCE] if remove(store, url)
            ]
            with catalog.transaction() as session:
                session.execute(delete(column.class_).where(column.in_(removed)))
