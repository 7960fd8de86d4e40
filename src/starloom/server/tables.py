"""The catalog's tables. Every change here needs a migration."""

from datetime import UTC, datetime
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import JSON, DateTime, Dialect, ForeignKey, MetaData, String, TypeDecorator, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from starloom.home import home
from starloom.spec import locations
from starloom.spec.api import ACTIVE_STATES, JobState, Owner
from starloom.spec.job import Resources, Spec
from starloom.spec.manifest import CheckpointRef
from starloom.spec.snapshot import Snapshot
from starloom.spec.work import Failure, Result, Train, Work


def now() -> datetime:
    return datetime.now(UTC)


class _Moment(TypeDecorator[datetime]):
    """UTC, which SQLite would otherwise give back without its zone."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


def _document(schema: Any) -> TypeDecorator[Any]:
    """A JSON column that holds one of our schemas."""
    adapter: TypeAdapter[Any] = TypeAdapter(schema)

    class Document(TypeDecorator[Any]):
        impl = JSON(none_as_null=True)
        cache_ok = True

        def process_bind_param(self, value: Any, dialect: Dialect) -> Any:
            return None if value is None else adapter.dump_python(value, mode="json")

        def process_result_value(self, value: Any, dialect: Dialect) -> Any:
            return None if value is None else adapter.validate_python(value)

    return Document()


class Base(DeclarativeBase):
    type_annotation_map = {datetime: _Moment, JobState: String()}  # noqa: RUF012
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_name)s",
        }
    )


class StoreRow(Base):
    """Kept when a space moves to another store, because its older versions stay here."""

    __tablename__ = "stores"
    id: Mapped[int] = mapped_column(primary_key=True)
    #: None for the folder in the home, which can then be moved.
    location: Mapped[str | None] = mapped_column(unique=True)
    sealed_access: Mapped[bytes | None]

    @property
    def url(self) -> str:
        return self.location or str(home() / "store")


class Space(Base):
    __tablename__ = "spaces"
    name: Mapped[str] = mapped_column(primary_key=True)
    store_id: Mapped[int] = mapped_column(ForeignKey("stores.id"))
    store: Mapped[StoreRow] = relationship()


class SnapshotRow(Base):
    __tablename__ = "snapshots"
    id: Mapped[str] = mapped_column(primary_key=True)
    content: Mapped[Snapshot] = mapped_column(_document(Snapshot), deferred=True)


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
    work: Mapped[Work] = mapped_column(_document(Work))
    resources: Mapped[Resources] = mapped_column(_document(Resources))
    code: Mapped[dict[str, str]] = mapped_column(JSON, deferred=True)
    owner: Mapped[Owner] = mapped_column(_document(Owner))
    #: The user's credentials, until the job ends.
    sealed_access: Mapped[bytes | None]
    state: Mapped[JobState] = mapped_column(index=True, default="queued")
    waiting_for: Mapped[str | None]
    deadline: Mapped[datetime | None]
    #: When its task was last reported killed, unless something has claimed it since.
    released: Mapped[datetime | None]
    created: Mapped[datetime] = mapped_column(default=now)
    ended: Mapped[datetime | None]
    result: Mapped[Result | None] = mapped_column(_document(Result))
    #: Set on an active job, this tells the controller to stop it.
    failure: Mapped[Failure | None] = mapped_column(_document(Failure))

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
        """The training job whose spec and code this one runs."""
        return self if isinstance(self.work, Train) or self.base is None else self.base

    @property
    def spec(self) -> Spec:
        work = self.origin.work
        assert isinstance(work, Train)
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
    failure: Mapped[Failure | None] = mapped_column(_document(Failure))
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
