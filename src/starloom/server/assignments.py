"""What the workers of a job's next attempt are told, and the credentials that they are given."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from starloom.server import checkpoints, releases, streams, versions
from starloom.server.catalog import Catalog
from starloom.server.lineage import Lineage
from starloom.server.tables import Job, SnapshotRow, StoreRow, Version
from starloom.spec.access import Access, Credentials
from starloom.spec.gate import Gate
from starloom.spec.lineage import Profile
from starloom.spec.manifest import CheckpointRef
from starloom.spec.release import Release
from starloom.spec.resources import Resources
from starloom.spec.snapshot import Snapshot
from starloom.spec.work import Assignment, Compact, OwnSpec, PredictStream, Train, TrainStream, snapshot_ids


def assign(session: Session, job: Job, attempt: int) -> tuple[Assignment, list[int]]:
    """Also gives the ids of all the checkpoints that it names."""
    reads: set[int] = set()

    def ref(checkpoint_id: int | None) -> CheckpointRef | None:
        rows = checkpoints.chain(session, checkpoint_id) if checkpoint_id else []
        reads.update(row.id for row in rows)
        return checkpoints.ref_of(rows) if rows else None

    work, base, held = job.work, job.base, checkpoints.held_by(session, job)
    offsets = streams.offsets_for(session, job) if isinstance(work, TrainStream) else {}
    resume = [row.id for row in held]
    if isinstance(work, TrainStream) and held:
        # Each delta needs all before it, so damage may be beneath all of these. Its versions then serve.
        kept = (
            versions.newest(job.space, job.subject)
            .filter_by(job_id=job.id)
            .with_only_columns(Version.checkpoint_id)
        )
        resume += [id_ for id_ in session.scalars(kept.limit(4)) if id_ and id_ not in resume]
        base = base if base and base.checkpoint_id else None
    served = _served(session, job)
    if served:
        ref(versions.find(session, job.space, served.model).checkpoint_id)
    base_id = (
        work.checkpoint if isinstance(work, Compact) else versions.use(base).checkpoint_id if base else None
    )
    is_predictor = served and isinstance(work, PredictStream)
    assignment = Assignment(
        job=job.id,
        attempt=attempt,
        work=work,
        spec=served.spec if served and is_predictor else job.any_spec,
        resources=resources(session, job),
        code={} if is_predictor else job.origin.code,
        snapshots=pinned(session, job),
        folder=job.folder,
        base=ref(base_id),
        base_spec=base.job.any_spec if base else None,
        served=served,
        recent=_recent(session, job),
        offsets=offsets,
        group=streams.group_of(job.space, work),
        resume=list(map(ref, resume)),
    )
    return assignment, sorted(reads)


def resources(session: Session, job: Job) -> Resources:
    """Unless it names an image, a job that uses a model runs in the one that the model's spec names."""
    origin = job.origin
    if not isinstance(origin.work, OwnSpec):
        followed = versions.by_bare_name(session, job.space, job.subject)
        origin = followed.job if followed else job
    image = job.resources.image or (
        origin.work.spec.resources.image if isinstance(origin.work, OwnSpec) else None
    )
    return job.resources.model_copy(update={"image": image}) if image else job.resources


def pinned(session: Session, job: Job) -> dict[str, Snapshot]:
    return {id_: session.get_one(SnapshotRow, id_).content for id_ in snapshot_ids(job.work)}


def credentials(session: Session, catalog: Catalog, job: Job) -> Credentials:
    """Without links, which are signed outside a transaction. Layers may be in any store the space has had."""
    is_used = select(Job.id).filter_by(store_id=StoreRow.id, space=job.space).exists()
    stores = session.scalars(select(StoreRow).where(is_used))
    return Credentials(
        user=catalog.unseal(Access, job.sealed_access),
        stores={store.url: catalog.unseal(Access, store.sealed_access) for store in stores},
    )


def _served(session: Session, job: Job) -> Release | None:
    if isinstance(job.work, PredictStream):
        return releases.find(session, job.space, job.work.model)
    if not (job.interval and Gate(job.interval.gate).is_relative):
        return None
    rival = versions.served(session, job.space, job.subject)
    # One that has seen later data would win unfairly, and this child could not take its place anyway.
    return releases.release_of(session, rival) if rival and rival.as_of <= job.interval.end else None


def _recent(session: Session, job: Job) -> list[Profile]:
    if not (isinstance(job.work, Train) and job.interval):
        return []
    lineage = Lineage(session, job.space, job.subject)
    link = lineage.at(job.interval.end)
    if link and link.version and job.work.samples in snapshot_ids(link.version.job.work):
        return []  # these very files have passed before
    return lineage.recent(job.interval.start, job.spec.checks.recent)
