"""Users, roles, drives and datasets. What was there becomes the administrator's."""

from typing import Any

import sqlalchemy as sa
from alembic import context, op
from cryptography.fernet import InvalidToken

from starloom.errors import StarloomError

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _people()
    _drives()
    _datasets()
    op.add_column("jobs", _column("user", sa.String, server_default="admin"))
    op.add_column("jobs", _column("datasets", sa.JSON, server_default="[]"))
    op.add_column("jobs", _column("reads_drive", sa.Boolean, server_default=sa.false()))
    _table(
        "space_snapshots",
        ["space", "snapshot_id"],
        sa.Column("private_to", sa.String),
        _column("space", sa.String, sa.ForeignKey("spaces.name", name="fk_space_snapshots_space")),
        _column(
            "snapshot_id", sa.String, sa.ForeignKey("snapshots.id", name="fk_space_snapshots_snapshot_id")
        ),
    )
    op.execute("INSERT INTO space_snapshots (space, snapshot_id) SELECT 'default', id FROM snapshots")
    for name in ("stores", "jobs"):
        _nest_s3_keys(sa.table(name, sa.column("id"), sa.column("sealed_access")))


def _people() -> None:
    users = _table("users", ["name"], _column("name", sa.String), _column("is_admin", sa.Boolean))
    op.execute(users.insert().values(name="admin", is_admin=True))
    _table(
        "tokens",
        ["id"],
        _column("id", sa.String),
        _user("tokens"),
        _column("sha256", sa.String),
        _column("label", sa.String),
        _column("created", sa.DateTime),
        sa.Column("expires", sa.DateTime),
        sa.Column("revoked", sa.DateTime),
        sa.UniqueConstraint("sha256", name="uq_tokens_sha256"),
    )
    _table(
        "members",
        ["space", "user"],
        _column("space", sa.String, sa.ForeignKey("spaces.name", name="fk_members_space")),
        _user("members"),
        _column("role", sa.String),
    )


def _drives() -> None:
    stores = _table(
        "drive_stores",
        ["id"],
        _column("id", sa.Integer),
        sa.Column("location", sa.String),
        sa.Column("sealed_access", sa.LargeBinary),
        _column("chosen", sa.DateTime),
        sa.UniqueConstraint("location", name="uq_drive_stores_location"),
    )
    op.execute(stores.insert().values(chosen=sa.func.now()))
    _table(
        "blobs",
        ["name"],
        _column("name", sa.String),
        _column("store_id", sa.Integer, sa.ForeignKey("drive_stores.id", name="fk_blobs_store_id")),
        _column("size", sa.BigInteger),
        _column("in_dataset", sa.Boolean),
        sa.Column("expired", sa.DateTime),
        sa.Index("ix_blobs_expired", "expired"),
    )
    _table(
        "drive_files",
        ["user", "path"],
        _user("drive_files"),
        _column("path", sa.String),
        _column("blob_name", sa.String, sa.ForeignKey("blobs.name", name="fk_drive_files_blob_name")),
        sa.Index("ix_drive_files_blob_name", "blob_name"),
    )


def _datasets() -> None:
    _table("datasets", ["name"], _column("name", sa.String), _user("datasets", "owner"))
    _table(
        "dataset_versions",
        ["name", "number"],
        _column("name", sa.String, sa.ForeignKey("datasets.name", name="fk_dataset_versions_name")),
        _column("number", sa.Integer),
        _column("description", sa.String),
        _column("created", sa.DateTime),
        _column("files", sa.JSON),
        _column("count", sa.Integer),
        _column("size", sa.BigInteger),
        sa.Column("sealed_access", sa.LargeBinary),
    )
    _table(
        "grants",
        ["dataset", "user"],
        _column("dataset", sa.String, sa.ForeignKey("datasets.name", name="fk_grants_dataset")),
        _user("grants"),
        _column("decision", sa.String),
        _column("reason", sa.String),
        sa.Column("expires", sa.DateTime),
    )
    _table(
        "audit",
        ["id"],
        _column("id", sa.Integer),
        _column("at", sa.DateTime),
        _column("user", sa.String),
        _column("action", sa.String),
        sa.Column("dataset", sa.String),
        _column("detail", sa.String),
        sa.Index("ix_audit_dataset", "dataset"),
    )


def _nest_s3_keys(table: Any) -> None:
    """Credentials were S3's alone, and are now kept by scheme."""
    connection, fernet = op.get_bind(), context.config.attributes["fernet"]
    for row in connection.execute(table.select().where(table.c.sealed_access.is_not(None))).all():
        try:
            nested = fernet.encrypt(b'{"s3":' + fernet.decrypt(row.sealed_access) + b"}")
        except InvalidToken:
            raise StarloomError(
                "catalog.key does not open the stored credentials, which this upgrade rewrites. Restore it."
            ) from None
        connection.execute(table.update().where(table.c.id == row.id).values(sealed_access=nested))


def _table(name: str, key: list[str], *parts: Any) -> sa.Table:
    return op.create_table(name, *parts, sa.PrimaryKeyConstraint(*key, name=f"pk_{name}"))


def _column(name: str, *parts: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, *parts, nullable=False, **options)


def _user(table: str, name: str = "user") -> sa.Column[Any]:
    return _column(name, sa.String, sa.ForeignKey("users.name", name=f"fk_{table}_{name}"))
