"""The first catalog, with a default space whose store is in the home."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    stores = op.create_table(
        "stores",
        sa.Column("id", sa.Integer, nullable=False),
        sa.Column("location", sa.String),
        sa.Column("sealed_access", sa.LargeBinary),
        sa.PrimaryKeyConstraint("id", name="pk_stores"),
        sa.UniqueConstraint("location", name="uq_stores_location"),
    )
    spaces = op.create_table(
        "spaces",
        sa.Column("name", sa.String, nullable=False),
        sa.Column(
            "store_id", sa.Integer, sa.ForeignKey("stores.id", name="fk_spaces_store_id"), nullable=False
        ),
        sa.PrimaryKeyConstraint("name", name="pk_spaces"),
    )
    op.create_table(
        "snapshots",
        sa.Column("id", sa.String, nullable=False),
        sa.Column("content", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_snapshots"),
    )
    op.create_table(
        "airflows",
        sa.Column("url", sa.String, nullable=False),
        sa.Column("sealed_login", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("url", name="pk_airflows"),
    )
    op.create_table(
        "jobs",
        sa.Column("id", sa.Integer, nullable=False),
        sa.Column("key", sa.String, nullable=False),
        sa.Column("uid", sa.String, nullable=False),
        sa.Column("space", sa.String, sa.ForeignKey("spaces.name", name="fk_jobs_space"), nullable=False),
        sa.Column(
            "store_id", sa.Integer, sa.ForeignKey("stores.id", name="fk_jobs_store_id"), nullable=False
        ),
        sa.Column("base_id", sa.Integer, sa.ForeignKey("jobs.id", name="fk_jobs_base_id")),
        sa.Column("work", sa.JSON, nullable=False),
        sa.Column("resources", sa.JSON, nullable=False),
        sa.Column("code", sa.JSON, nullable=False),
        sa.Column("owner", sa.JSON, nullable=False),
        sa.Column("sealed_access", sa.LargeBinary),
        sa.Column("state", sa.String, nullable=False),
        sa.Column("waiting_for", sa.String),
        sa.Column("deadline", sa.DateTime),
        sa.Column("released", sa.DateTime),
        sa.Column("created", sa.DateTime, nullable=False),
        sa.Column("ended", sa.DateTime),
        sa.Column("result", sa.JSON),
        sa.Column("failure", sa.JSON),
        sa.PrimaryKeyConstraint("id", name="pk_jobs"),
        sa.UniqueConstraint("key", name="uq_jobs_key"),
        sa.Index("ix_jobs_state", "state"),
    )
    op.create_table(
        "attempts",
        sa.Column("job_id", sa.Integer, sa.ForeignKey("jobs.id", name="fk_attempts_job_id"), nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("started", sa.DateTime, nullable=False),
        sa.Column("ended", sa.DateTime),
        sa.Column("failure", sa.JSON),
        sa.Column("manifests", sa.Integer, nullable=False),
        sa.PrimaryKeyConstraint("job_id", "number", name="pk_attempts"),
    )
    op.create_table(
        "checkpoints",
        sa.Column("id", sa.Integer, nullable=False),
        sa.Column(
            "job_id", sa.Integer, sa.ForeignKey("jobs.id", name="fk_checkpoints_job_id"), nullable=False
        ),
        sa.Column("path", sa.String, nullable=False),
        sa.Column("sha256", sa.String, nullable=False),
        sa.Column("best_path", sa.String),
        sa.Column("expired", sa.DateTime),
        sa.PrimaryKeyConstraint("id", name="pk_checkpoints"),
        sa.Index("ix_checkpoints_job_id", "job_id"),
        sa.Index("ix_checkpoints_expired", "expired"),
    )
    op.create_table(
        "versions",
        sa.Column("job_id", sa.Integer, sa.ForeignKey("jobs.id", name="fk_versions_job_id"), nullable=False),
        sa.Column("space", sa.String, sa.ForeignKey("spaces.name", name="fk_versions_space"), nullable=False),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("path", sa.String, nullable=False),
        sa.Column("sha256", sa.String, nullable=False),
        sa.Column("as_of", sa.DateTime, nullable=False),
        sa.Column("published", sa.DateTime),
        sa.Column("refusal", sa.String),
        sa.PrimaryKeyConstraint("job_id", name="pk_versions"),
        sa.UniqueConstraint("space", "name", "number", name="uq_versions_space_name_number"),
    )
    op.execute(stores.insert().values(location=None))
    op.execute(spaces.insert().values(name="default", store_id=sa.select(stores.c.id).scalar_subquery()))
