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
from starloom.server.tables.jobs import (
    Airflow,
    Attempt,
    Job,
    LogPiece,
    Quota,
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
    "Grant",
    "Job",
    "Link",
    "LogPiece",
    "Member",
    "Quota",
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
