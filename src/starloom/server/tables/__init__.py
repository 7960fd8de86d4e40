"""The catalog's tables. Every change to one needs a migration."""

from starloom.server.tables.base import Base, StoreColumns, now
from starloom.server.tables.datasets import (
    AuditEntry,
    Blob,
    Dataset,
    DatasetVersion,
    DriveFile,
    DriveStore,
    Grant,
)
from starloom.server.tables.events import ExhibitRow, PointRow, Scalar
from starloom.server.tables.jobs import (
    Airflow,
    Attempt,
    Job,
    LogPiece,
    Quota,
    Reading,
    SnapshotRow,
    Space,
    SpaceSnapshot,
    StoreRow,
)
from starloom.server.tables.models import CheckpointRow, Link, Serving, Version
from starloom.server.tables.people import Member, Token, User

__all__ = [
    "Airflow",
    "Attempt",
    "AuditEntry",
    "Base",
    "Blob",
    "CheckpointRow",
    "Dataset",
    "DatasetVersion",
    "DriveFile",
    "DriveStore",
    "ExhibitRow",
    "Grant",
    "Job",
    "Link",
    "LogPiece",
    "Member",
    "PointRow",
    "Quota",
    "Reading",
    "Scalar",
    "Serving",
    "SnapshotRow",
    "Space",
    "SpaceSnapshot",
    "StoreColumns",
    "StoreRow",
    "Token",
    "User",
    "Version",
    "now",
]
