"""Spaces, their jobs, and what those read and make."""

from datetime import datetime

from sqlalchemy import JSON, ForeignKey, UniqueConstraint, false
from sqlalchemy.orm import Mapped, mapped_column, relationship

from starloom.server.tables.base import Base, StoreColumns, document, now
from starloom.spec import locations
from starloom.spec.api import ACTIVE_STATES, JobState, Owner
from starloom.spec.job import Resources, Spec
from starloom.spec.manifest import CheckpointRef
from starloom.spec.people import ADMIN
from starloom.spec.snapshot import Snapshot
from starloom.spec.work import Failure, Result, Stage, Train, Work


class StoreRow(StoreColumns, Base):
    __tablename__ = "stores"
    folder_in_home = "store"


class Space(Base):
    __tablename__ = "spaces"
    name: Mapped[str] = mapped_column(primary_key=True)
    store_id: Mapped[int] = mapped_column(ForeignKey("stores.id"))
    store: Mapped[StoreRow] = relationship()


class SnapshotRow(Base):
    __tablename__ = "snapshots"
    id: Mapped[str] = mapped_column(primary_key=True)
    content: Mapped[Snapshot] = mapped_column(document(Snapshot), deferred=True)


class SpaceSnapshot(Base):
    """A snapshot is known only in the spaces that pinned it."""

    __tablename__ = "space_snapshots"
    space: Mapped[str] = mapped_column(ForeignKey("spaces.name"), primary_key=True)
    snapshot_id: Mapped[str] = mapped_column(ForeignKey("snapshots.id"), primary_key=True)
    #: The user whose drive its files are in.
    private_to: Mapped[str | None]
    snapshot: Mapped[SnapshotRow] = relationship()


class Airflow(Base):
    __tablename__ = "airflows"
    url: Mapped[str] = mapped_column(primary_key=True)
    sealed_login: Mapped[bytes]


class Job(Base):
    __tablename__ = "jobs"
    id: Mapped[int] = mapped_column(primary_key=True)
    key: Mapped[str] = mapped_column(unique=True)
    #: Names its folder, so that two catalogs can share a store.
    uid: Mapped[str]
    space: Mapped[str] = mapped_column(ForeignKey("spaces.name"))
    store_id: Mapped[int] = mapped_column(ForeignKey("stores.id"))
    #: The job whose version this one scores with, exports or continues from.
    base_id: Mapped[int | None] = mapped_column(ForeignKey("jobs.id"))
    work: Mapped[Work] = mapped_column(document(Work))
    resources: Mapped[Resources] = mapped_column(document(Resources))
    code: Mapped[dict[str, str]] = mapped_column(JSON, deferred=True)
    owner: Mapped[Owner] = mapped_column(document(Owner))
    user: Mapped[str] = mapped_column(server_default=ADMIN)
    #: The dataset versions that it reads.
    datasets: Mapped[list[str]] = mapped_column(JSON, server_default="[]")
    reads_drive: Mapped[bool] = mapped_column(server_default=false())
    #: The user's credentials, until the job ends.
    sealed_access: Mapped[bytes | None]
    state: Mapped[JobState] = mapped_column(index=True, default="queued")
    waiting_for: Mapped[str | None]
    deadline: Mapped[datetime | None]
    #: When its task was last reported killed, unless something has claimed it since.
    released: Mapped[datetime | None]
    created: Mapped[datetime] = mapped_column(default=now)
    ended: Mapped[datetime | None]
    result: Mapped[Result | None] = mapped_column(document(Result))
    #: Set on an active job, this tells the controller to stop it.
    failure: Mapped[Failure | None] = mapped_column(document(Failure))

    store: Mapped[StoreRow] = relationship()
    base: Mapped["Job | None"] = relationship(remote_side=[id])
    attempts: Mapped[list["Attempt"]] = relationship(order_by="Attempt.number", back_populates="job")
    checkpoints: Mapped[list["CheckpointRow"]] = relationship(
        order_by="CheckpointRow.id", back_populates="job"
    )
    version: Mapped["Version | None"] = relationship(back_populates="job")

    @property
    def is_active(self) -> bool:
        return self.state in ACTIVE_STATES

    @property
    def origin(self) -> "Job":
        """The job whose spec and code this one runs."""
        return self if isinstance(self.work, Train) or self.base is None else self.base

    @property
    def spec(self) -> Spec:
        work = self.origin.work
        assert isinstance(work, Train | Stage)
        return work.spec

    @property
    def folder(self) -> str:
        return locations.join(self.store.url, "jobs", f"{self.id}-{self.uid}")

    def ref(self, path: str, sha256: str) -> CheckpointRef:
        return CheckpointRef(url=locations.join(self.folder, path), sha256=sha256)


class Attempt(Base):
    __tablename__ = "attempts"
    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    started: Mapped[datetime] = mapped_column(default=now)
    ended: Mapped[datetime | None]
    failure: Mapped[Failure | None] = mapped_column(document(Failure))
    #: How many of its manifests have been read. Frozen when it ends.
    manifests: Mapped[int] = mapped_column(default=0)
    job: Mapped[Job] = relationship(back_populates="attempts")

    @property
    def name(self) -> str:
        """What the backend knows it by."""
        return f"{self.job_id}-{self.job.uid}-{self.number}"


class CheckpointRow(Base):
    __tablename__ = "checkpoints"
    id: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id"), index=True)
    #: Of the manifest, within the job's folder.
    path: Mapped[str]
    #: Empty for one that was never committed, and is here only to be deleted.
    sha256: Mapped[str]
    #: The best epoch's checkpoint, which resuming from this one needs.
    best_path: Mapped[str | None]
    #: When nothing needed it any more.
    expired: Mapped[datetime | None] = mapped_column(index=True)
    job: Mapped[Job] = relationship(back_populates="checkpoints")


class Version(Base):
    __tablename__ = "versions"
    __table_args__ = (UniqueConstraint("space", "name", "number"),)
    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    space: Mapped[str] = mapped_column(ForeignKey("spaces.name"))
    name: Mapped[str]
    number: Mapped[int]
    path: Mapped[str]
    sha256: Mapped[str]
    #: When its data ends or, if nobody said, when it was made.
    as_of: Mapped[datetime]
    published: Mapped[datetime | None]
    refusal: Mapped[str | None]
    job: Mapped[Job] = relationship(back_populates="version")

    @property
    def label(self) -> str:
        return f"{self.name}@{self.number}"

    @property
    def checkpoint(self) -> CheckpointRef:
        return self.job.ref(self.path, self.sha256)
