"""Spaces, their jobs, and what those read."""

import secrets
from datetime import datetime
from typing import TYPE_CHECKING

from sqlalchemy import JSON, BigInteger, ForeignKey, Index, false
from sqlalchemy.orm import Mapped, mapped_column, relationship

from starloom.server.tables.base import Base, StoreColumns, document, now
from starloom.spec import locations
from starloom.spec.api import ACTIVE_STATES, STARTED_STATES, JobState, Owner
from starloom.spec.job import Spec
from starloom.spec.kinds import AnySpec, as_feed
from starloom.spec.lineage import Gap, Interval
from starloom.spec.people import ADMIN
from starloom.spec.resources import Layout, Resources
from starloom.spec.snapshot import Snapshot
from starloom.spec.work import Failure, OwnSpec, Progress, Result, Train, Work

if TYPE_CHECKING:
    from starloom.server.tables.models import Version


class StoreRow(StoreColumns, Base):
    __tablename__ = "stores"
    folder_in_home = "store"


class Space(Base):
    __tablename__ = "spaces"
    name: Mapped[str] = mapped_column(primary_key=True)
    store_id: Mapped[int] = mapped_column(ForeignKey("stores.id"))
    store: Mapped[StoreRow] = relationship()


class Quota(Base):
    __tablename__ = "quotas"
    space: Mapped[str] = mapped_column(ForeignKey("spaces.name"), primary_key=True)
    #: A GPU type, "cpu" or "slot".
    kind: Mapped[str] = mapped_column(primary_key=True)
    amount: Mapped[int]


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
    # The first three hold all that lists filter by, so that a rare mix of filters reads no job's own row.
    __table_args__ = (
        Index("ix_jobs_listed", "id", "space", "state", "kind", "user", "subject"),
        Index("ix_jobs_by_state", "state", "id", "space", "kind", "user", "subject"),
        Index("ix_jobs_by_subject", "subject", "id", "space", "state", "kind", "user"),
        Index("ix_jobs_by_dag", "dag_id", "id"),
        Index("ix_jobs_by_run", "run_id", "dag_id", "task_id"),
        Index("ix_jobs_by_store", "store_id", "space"),
    )
    id: Mapped[int] = mapped_column(primary_key=True)
    key: Mapped[str] = mapped_column(unique=True)
    #: Of the request that made it, unless a task did. A task's retry may ask for something else.
    request_sha256: Mapped[str | None]
    #: Names its folder, so that two catalogs can share a store.
    uid: Mapped[str] = mapped_column(default=lambda: secrets.token_hex(4))
    space: Mapped[str] = mapped_column(ForeignKey("spaces.name"))
    store_id: Mapped[int] = mapped_column(ForeignKey("stores.id"))
    #: The version that this one scores with, exports or continues from.
    base_version_id: Mapped[int | None] = mapped_column(ForeignKey("versions.id", use_alter=True))
    kind: Mapped[str]
    #: The name of its model.
    subject: Mapped[str]
    #: Of a stream: the job that it took over from.
    replaces: Mapped[int | None]
    #: Each pass of the controller reads every active job's.
    work: Mapped[Work] = mapped_column(document(Work, remembered=12_000))
    resources: Mapped[Resources] = mapped_column(document(Resources))
    code: Mapped[dict[str, str]] = mapped_column(JSON, deferred=True)
    owner: Mapped[Owner] = mapped_column(document(Owner))
    #: Of the task that started it, even if it has another owner now.
    airflow: Mapped[str | None]
    dag_id: Mapped[str | None]
    task_id: Mapped[str | None]
    run_id: Mapped[str | None]
    map_index: Mapped[int | None]
    user: Mapped[str] = mapped_column(server_default=ADMIN)
    #: The dataset versions that it reads.
    datasets: Mapped[list[str]] = mapped_column(JSON, server_default="[]")
    reads_drive: Mapped[bool] = mapped_column(server_default=false())
    #: The user's credentials, until the job ends.
    sealed_access: Mapped[bytes | None]
    state: Mapped[JobState] = mapped_column(default="queued")
    waiting_for: Mapped[str | None]
    #: Set while nothing is making its parent, with the time since which the same one has been lacking.
    gap: Mapped[Gap | None] = mapped_column(document(Gap))
    gap_since: Mapped[datetime | None]
    #: Since when it has waited for nothing but room, and how many seconds it had done so before.
    ready: Mapped[datetime | None]
    waited: Mapped[float] = mapped_column(server_default="0")
    deadline: Mapped[datetime | None]
    #: When its task was last reported killed, unless something has claimed it since.
    released: Mapped[datetime | None]
    created: Mapped[datetime] = mapped_column(default=now)
    ended: Mapped[datetime | None]
    result: Mapped[Result | None] = mapped_column(document(Result))
    #: Set on an active job, this tells the controller to stop it.
    failure: Mapped[Failure | None] = mapped_column(document(Failure))

    store: Mapped[StoreRow] = relationship()
    base: Mapped["Version | None"] = relationship(foreign_keys=[base_version_id], post_update=True)
    attempts: Mapped[list["Attempt"]] = relationship(order_by="Attempt.number", back_populates="job")
    readings: Mapped[list["Reading"]] = relationship()

    @property
    def is_active(self) -> bool:
        return self.state in ACTIVE_STATES

    @property
    def has_workers(self) -> bool:
        return self.state in STARTED_STATES

    @property
    def origin(self) -> "Job":
        """The job whose spec and code this one runs."""
        return self if isinstance(self.work, OwnSpec) or self.base is None else self.base.job

    @property
    def any_spec(self) -> AnySpec:
        work = self.origin.work
        assert isinstance(work, OwnSpec)
        return work.spec

    @property
    def spec(self) -> Spec:
        """For what only feed models can do. Any other is refused."""
        return as_feed(self.any_spec)

    @property
    def interval(self) -> Interval | None:
        return self.work.interval if isinstance(self.work, Train) else None

    @property
    def folder(self) -> str:
        return locations.join(self.store.url, "jobs", f"{self.id}-{self.uid}")


class Reading(Base):
    """Finds the jobs that read a dataset."""

    __tablename__ = "readings"
    dataset: Mapped[str] = mapped_column(primary_key=True)
    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id"), primary_key=True)


class Attempt(Base):
    __tablename__ = "attempts"
    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    started: Mapped[datetime] = mapped_column(default=now)
    ended: Mapped[datetime | None] = mapped_column(index=True)
    failure: Mapped[Failure | None] = mapped_column(document(Failure))
    #: How many of its manifests have been read. Frozen when it ends.
    manifests: Mapped[int] = mapped_column(default=0)
    #: How many of its batches of events have been read.
    events: Mapped[int] = mapped_column(server_default="0")
    #: The checkpoints that it was told of, until it has loaded them.
    reads: Mapped[list[int]] = mapped_column(JSON, server_default="[]")
    layout: Mapped[Layout] = mapped_column(document(Layout))
    #: Set by the planner, this tells the controller to stop it. Its job then queues again.
    eviction: Mapped[str | None]
    progress: Mapped[Progress | None] = mapped_column(document(Progress))
    #: How much of its log has been taken from the backend, and how many characters that came to.
    log_cursor: Mapped[dict[str, int]] = mapped_column(JSON, server_default="{}")
    log_size: Mapped[int] = mapped_column(BigInteger, server_default="0")
    job: Mapped[Job] = relationship(back_populates="attempts")

    @property
    def name(self) -> str:
        """What the backend knows it by."""
        return f"{self.job_id}-{self.job.uid}-{self.number}"


class LogPiece(Base):
    """Whole lines of an attempt's log."""

    __tablename__ = "log_pieces"
    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    attempt: Mapped[int] = mapped_column(primary_key=True)
    #: How many characters come before it.
    start: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    text: Mapped[str]
