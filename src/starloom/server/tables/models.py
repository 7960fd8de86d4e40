"""What jobs make: checkpoints, versions, lineages, and what is served."""

from datetime import datetime
from typing import Literal

from sqlalchemy import JSON, BigInteger, ForeignKey, Index, String, UniqueConstraint, text
from sqlalchemy.orm import Mapped, mapped_column, relationship

from starloom.server.tables.base import Base, document, now
from starloom.server.tables.jobs import Job, StoreRow
from starloom.spec import locations
from starloom.spec.gate import Metrics
from starloom.spec.lineage import LinkKind
from starloom.spec.stream import Offsets

_SERVABLE = text("published IS NOT NULL AND checkpoint_id IS NOT NULL")


class CheckpointRow(Base):
    __tablename__ = "checkpoints"
    id: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id"), index=True)
    #: Of the manifest, within the job's folder.
    path: Mapped[str]
    #: Empty for one that was never committed, and is here only to be deleted.
    sha256: Mapped[str] = mapped_column(default="")
    #: Its hash or, for one that compaction wrote, the identity of the delta that it stands for.
    identity: Mapped[str] = mapped_column(index=True, default="")
    #: Of a delta: what it changes.
    base_id: Mapped[int | None] = mapped_column(ForeignKey("checkpoints.id", ondelete="SET NULL"), index=True)
    size: Mapped[int] = mapped_column(BigInteger, default=0)
    #: The best epoch's checkpoint, which resuming from this one needs.
    best_path: Mapped[str | None]
    #: Whether its job may resume from it.
    held: Mapped[bool] = mapped_column(default=False)
    #: When nothing needed it any more.
    expired: Mapped[datetime | None] = mapped_column(index=True)
    job: Mapped[Job] = relationship()

    @property
    def url(self) -> str:
        return locations.join(self.job.folder, self.path)


class Version(Base):
    __tablename__ = "versions"
    __table_args__ = (
        UniqueConstraint("space", "name", "number"),
        Index("ix_versions_by_space", "space", "id"),
        Index("ix_versions_by_number", "space", "number", "name"),
        Index(
            "ix_versions_servable",
            "space",
            "name",
            "as_of",
            "number",
            sqlite_where=_SERVABLE,
            postgresql_where=_SERVABLE,
        ),
    )
    id: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id"), index=True)
    space: Mapped[str] = mapped_column(ForeignKey("spaces.name"))
    name: Mapped[str]
    number: Mapped[int]
    #: Only offline versions are kept for good.
    origin: Mapped[Literal["offline", "interval", "stream"]] = mapped_column(String)
    parent_id: Mapped[int | None] = mapped_column(ForeignKey("versions.id"))
    #: None once it has expired.
    checkpoint_id: Mapped[int | None] = mapped_column(ForeignKey("checkpoints.id"), index=True)
    samples: Mapped[int] = mapped_column(BigInteger)
    metrics: Mapped[Metrics] = mapped_column(JSON)
    #: The dataset versions that it and its ancestors saw.
    datasets: Mapped[list[str]] = mapped_column(JSON)
    #: Of a stream: whether later checkpoints still become its revisions, and where each partition goes on.
    is_open: Mapped[bool] = mapped_column(default=False)
    revision: Mapped[int] = mapped_column(default=1)
    offsets: Mapped[Offsets | None] = mapped_column(document(Offsets))
    created: Mapped[datetime] = mapped_column(default=now)
    #: When its data ends or, if nobody said, when it was made.
    as_of: Mapped[datetime]
    published: Mapped[datetime | None]
    refusal: Mapped[str | None]
    job: Mapped[Job] = relationship(foreign_keys=[job_id])
    parent: Mapped["Version | None"] = relationship(remote_side=[id])

    @property
    def label(self) -> str:
        return f"{self.name}@{self.number}"


class Link(Base):
    """The one current entry of a model's lineage that ends at a moment."""

    __tablename__ = "links"
    __table_args__ = (
        Index("ix_links_by_kind", "space", "name", "kind", "end"),
        Index("ix_links_by_staleness", "space", "name", "stale", "end"),
    )
    space: Mapped[str] = mapped_column(ForeignKey("spaces.name"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    end: Mapped[datetime] = mapped_column(primary_key=True)
    #: None for a base.
    start: Mapped[datetime | None]
    kind: Mapped[LinkKind] = mapped_column(String)
    #: None if it was skipped, or begins from nothing.
    version_id: Mapped[int | None] = mapped_column(ForeignKey("versions.id"), index=True)
    #: Whether it was trained from something other than what now comes before it.
    stale: Mapped[bool] = mapped_column(default=False)
    version: Mapped[Version | None] = relationship()


class Serving(Base):
    """A model that is pinned, or that a predictor has asked to follow."""

    __tablename__ = "servings"
    space: Mapped[str] = mapped_column(ForeignKey("spaces.name"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    uid: Mapped[str]
    store_id: Mapped[int] = mapped_column(ForeignKey("stores.id"))
    pin_id: Mapped[int | None] = mapped_column(ForeignKey("versions.id"))
    #: Of the latest release, and of the one that is in the store.
    number: Mapped[int] = mapped_column(BigInteger, default=0)
    written: Mapped[int] = mapped_column(BigInteger, default=0)
    store: Mapped[StoreRow] = relationship()
    pin: Mapped[Version | None] = relationship()

    @property
    def url(self) -> str:
        return locations.join(self.store.url, "serving", f"{self.name}-{self.uid}.json")
