"""Drives, datasets, who may read them, and the audit log."""

from datetime import datetime

from sqlalchemy import JSON, BigInteger, ForeignKey
from sqlalchemy.orm import Mapped, mapped_column, relationship

from starloom.server.tables.base import Base, StoreColumns, document, now
from starloom.spec import locations
from starloom.spec.datasets import GrantState
from starloom.spec.snapshot import File


class DriveStore(StoreColumns, Base):
    """Holds uploads. Apart from the spaces' stores, because no job is ever given its keys."""

    __tablename__ = "drive_stores"
    folder_in_home = "drives"
    #: The one that was chosen last takes new uploads.
    chosen: Mapped[datetime]


class Blob(Base):
    """The bytes of one upload. Its name is random, so no path of a user's ever reaches a store."""

    __tablename__ = "blobs"
    name: Mapped[str] = mapped_column(primary_key=True)
    store_id: Mapped[int] = mapped_column(ForeignKey("drive_stores.id"))
    size: Mapped[int] = mapped_column(BigInteger)
    #: A dataset version holds it, so it outlives its place in the drive.
    in_dataset: Mapped[bool] = mapped_column(default=False)
    expired: Mapped[datetime | None] = mapped_column(index=True)
    store: Mapped[DriveStore] = relationship()

    @property
    def file(self) -> File:
        return File(url=locations.join(self.store.url, self.name), size=self.size, version="")


class DriveFile(Base):
    __tablename__ = "drive_files"
    user: Mapped[str] = mapped_column(ForeignKey("users.name"), primary_key=True)
    path: Mapped[str] = mapped_column(primary_key=True)
    blob_name: Mapped[str] = mapped_column(ForeignKey("blobs.name"), index=True)
    blob: Mapped[Blob] = relationship(lazy="joined")

    @property
    def file(self) -> File:
        return File(url=f"drive://{self.path}", size=self.blob.size, version=self.blob_name)


class Dataset(Base):
    __tablename__ = "datasets"
    name: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str] = mapped_column(ForeignKey("users.name"))
    versions: Mapped[list["DatasetVersion"]] = relationship(
        order_by="DatasetVersion.number", back_populates="dataset"
    )


class DatasetVersion(Base):
    __tablename__ = "dataset_versions"
    name: Mapped[str] = mapped_column(ForeignKey("datasets.name"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    description: Mapped[str]
    created: Mapped[datetime] = mapped_column(default=now)
    #: By their path in the dataset. An upload has an empty URL, and its blob's name as its version.
    files: Mapped[dict[str, File]] = mapped_column(document(dict[str, File]), deferred=True)
    columns: Mapped[dict[str, str]] = mapped_column(JSON, server_default="{}", deferred=True)
    count: Mapped[int]
    size: Mapped[int] = mapped_column(BigInteger)
    #: The owner's keys, if some files are read in place.
    sealed_access: Mapped[bytes | None]
    dataset: Mapped[Dataset] = relationship(back_populates="versions")

    @property
    def label(self) -> str:
        return f"{self.name}@{self.number}"


class Grant(Base):
    """One user's standing with all versions of a dataset."""

    __tablename__ = "grants"
    dataset: Mapped[str] = mapped_column(ForeignKey("datasets.name"), primary_key=True)
    user: Mapped[str] = mapped_column(ForeignKey("users.name"), primary_key=True)
    decision: Mapped[GrantState]
    reason: Mapped[str] = mapped_column(default="")
    expires: Mapped[datetime | None]

    @property
    def state(self) -> GrantState:
        return (
            "expired"
            if self.decision == "approved" and self.expires and self.expires <= now()
            else self.decision
        )


class AuditEntry(Base):
    """Only ever added."""

    __tablename__ = "audit"
    id: Mapped[int] = mapped_column(primary_key=True)
    at: Mapped[datetime] = mapped_column(default=now)
    user: Mapped[str]
    action: Mapped[str]
    dataset: Mapped[str | None] = mapped_column(index=True)
    detail: Mapped[str] = mapped_column(default="")
