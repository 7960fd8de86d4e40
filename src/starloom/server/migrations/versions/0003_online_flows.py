"""Deltas, lineages and streams. A job may now make several versions, so those get ids of their own."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    _checkpoints()
    _versions()
    _jobs()
    op.create_table(
        "links",
        _reference("links", "space", "spaces.name"),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("end", sa.DateTime, nullable=False),
        sa.Column("start", sa.DateTime),
        sa.Column("kind", sa.String, nullable=False),
        _reference("links", "version_id", "versions.id", nullable=True),
        sa.Column("stale", sa.Boolean, nullable=False),
        sa.PrimaryKeyConstraint("space", "name", "end", name="pk_links"),
        sa.Index("ix_links_version_id", "version_id"),
    )
    op.create_table(
        "servings",
        _reference("servings", "space", "spaces.name"),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("uid", sa.String, nullable=False),
        _reference("servings", "store_id", "stores.id"),
        _reference("servings", "pin_id", "versions.id", nullable=True),
        sa.Column("number", sa.BigInteger, nullable=False),
        sa.Column("written", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("space", "name", name="pk_servings"),
    )


def _may_have_rows() -> bool:
    """No catalog in PostgreSQL is this old. One passes through here only as it is created."""
    return op.get_bind().dialect.name == "sqlite"


def _reference(table: str, name: str, target: str, *, nullable: bool = False) -> sa.Column[object]:
    kind = sa.Integer if target.endswith(".id") else sa.String
    return sa.Column(name, kind, sa.ForeignKey(target, name=f"fk_{table}_{name}"), nullable=nullable)


def _checkpoints() -> None:
    with op.batch_alter_table("checkpoints") as table:
        table.add_column(sa.Column("identity", sa.String, nullable=False, server_default=""))
        table.add_column(sa.Column("base_id", sa.Integer))
        table.add_column(sa.Column("size", sa.BigInteger, nullable=False, server_default="0"))
        table.add_column(sa.Column("held", sa.Boolean, nullable=False, server_default=sa.false()))
        table.create_foreign_key(
            "fk_checkpoints_base_id", "checkpoints", ["base_id"], ["id"], ondelete="SET NULL"
        )
        table.create_index("ix_checkpoints_identity", ["identity"])
        table.create_index("ix_checkpoints_base_id", ["base_id"])
    op.execute(
        "UPDATE checkpoints SET identity = sha256,"
        " held = expired IS NULL AND job_id NOT IN (SELECT job_id FROM versions)"
    )


def _versions() -> None:
    if _may_have_rows():
        op.rename_table("versions", "old_versions")
    else:
        op.drop_table("versions")
    op.create_table(
        "versions",
        sa.Column("id", sa.Integer, nullable=False),
        _reference("versions", "job_id", "jobs.id"),
        _reference("versions", "space", "spaces.name"),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("origin", sa.String, nullable=False),
        _reference("versions", "parent_id", "versions.id", nullable=True),
        _reference("versions", "checkpoint_id", "checkpoints.id", nullable=True),
        sa.Column("samples", sa.BigInteger, nullable=False),
        sa.Column("metrics", sa.JSON, nullable=False),
        sa.Column("datasets", sa.JSON, nullable=False),
        sa.Column("is_open", sa.Boolean, nullable=False),
        sa.Column("revision", sa.Integer, nullable=False),
        sa.Column("offsets", sa.JSON),
        sa.Column("created", sa.DateTime, nullable=False),
        sa.Column("as_of", sa.DateTime, nullable=False),
        sa.Column("published", sa.DateTime),
        sa.Column("refusal", sa.String),
        sa.PrimaryKeyConstraint("id", name="pk_versions"),
        sa.UniqueConstraint("space", "name", "number", name="uq_versions_space_name_number"),
        sa.Index("ix_versions_job_id", "job_id"),
        sa.Index("ix_versions_checkpoint_id", "checkpoint_id"),
    )
    if not _may_have_rows():
        return
    # Each takes its job's id, so what pointed at the job now points at the version.
    op.execute(
        """
        WITH RECURSIVE ancestors (job_id, ancestor_id) AS (
            SELECT job_id, job_id FROM old_versions
            UNION SELECT job_id, base_id FROM ancestors JOIN jobs ON id = ancestor_id
        )
        INSERT INTO versions (id, job_id, space, name, number, origin, parent_id, checkpoint_id, samples,
                              metrics, datasets, is_open, revision, created, as_of, published, refusal)
        SELECT j.id, j.id, v.space, v.name, v.number, 'offline', j.base_id,
               (SELECT id FROM checkpoints c WHERE (c.job_id, c.path, c.sha256) = (j.id, v.path, v.sha256)),
               json_extract(j.result, '$.samples'), json_extract(j.result, '$.metrics'),
               (SELECT json_group_array(DISTINCT seen.value)
                FROM ancestors a JOIN jobs ON jobs.id = a.ancestor_id, json_each(jobs.datasets) seen
                WHERE a.job_id = j.id),
               false, 1, j.ended, v.as_of, v.published, v.refusal
        FROM old_versions v JOIN jobs j ON j.id = v.job_id
        """
    )
    op.drop_table("old_versions")


def _jobs() -> None:
    op.add_column("attempts", sa.Column("reads", sa.JSON, nullable=False, server_default="[]"))
    op.add_column("jobs", sa.Column("base_version_id", sa.Integer))
    op.add_column("jobs", sa.Column("kind", sa.String))
    op.add_column("jobs", sa.Column("subject", sa.String))
    if _may_have_rows():
        op.execute(
            "UPDATE jobs SET base_version_id = base_id, kind = json_extract(work, '$.kind'),"
            " subject = coalesce(json_extract(work, '$.spec.name'),"
            " (SELECT name FROM versions WHERE id = base_id))"
        )
    with op.batch_alter_table("jobs") as table:
        table.drop_constraint("fk_jobs_base_id")
        table.drop_column("base_id")
        table.create_foreign_key("fk_jobs_base_version_id", "versions", ["base_version_id"], ["id"])
        table.alter_column("kind", nullable=False)
        table.alter_column("subject", nullable=False)
        table.create_index("ix_jobs_subject", ["subject"])
        table.add_column(sa.Column("replaces", sa.Integer))
        table.add_column(sa.Column("gap", sa.JSON))
        table.add_column(sa.Column("gap_since", sa.DateTime))
