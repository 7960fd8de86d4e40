"""Scalars, tables and images; datasets' columns; and what lists of many jobs and versions are searched by."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_TASK = ("airflow", "dag_id", "task_id", "run_id")
_INDEXES = {
    "ix_jobs_listed": "id space state kind user subject",
    "ix_jobs_by_state": "state id space kind user subject",
    "ix_jobs_by_subject": "subject id space state kind user",
    "ix_jobs_by_dag": "dag_id id",
    "ix_jobs_by_run": "run_id dag_id task_id",
    "ix_jobs_by_store": "store_id space",
    "ix_attempts_ended": "ended",
    "ix_versions_by_space": "space id",
    "ix_versions_by_number": "space number name",
    "ix_links_by_kind": "space name kind end",
    "ix_links_by_staleness": "space name stale end",
}


def upgrade() -> None:
    _add_events()
    op.add_column("dataset_versions", sa.Column("columns", sa.JSON, nullable=False, server_default="{}"))
    for name in (*_TASK, "request_sha256"):
        op.add_column("jobs", sa.Column(name, sa.String))
    op.add_column("jobs", sa.Column("map_index", sa.Integer))
    documents = (sa.column(name, sa.JSON) for name in ("owner", "datasets"))
    jobs = sa.table("jobs", *map(sa.column, ("id", *_TASK, "map_index")), *documents)
    task = {name: jobs.c.owner[name].as_string() for name in _TASK}
    op.execute(jobs.update().values(**task, map_index=jobs.c.owner["map_index"].as_integer()))

    readings = op.create_table(
        "readings",
        sa.Column("dataset", sa.String, nullable=False),
        _job_id("readings"),
        sa.PrimaryKeyConstraint("dataset", "job_id", name="pk_readings"),
    )
    read = op.get_bind().execute(sa.select(jobs.c.id, jobs.c.datasets)).all()
    pairs = {(label.partition("@")[0], job_id) for job_id, labels in read for label in labels}
    op.bulk_insert(readings, [{"dataset": dataset, "job_id": job_id} for dataset, job_id in pairs])

    op.drop_index("ix_jobs_state")
    op.drop_index("ix_jobs_subject")
    for name, columns in _INDEXES.items():
        op.create_index(name, name.split("_")[1], columns.split())
    servable = sa.text("published IS NOT NULL AND checkpoint_id IS NOT NULL")
    op.create_index(
        "ix_versions_servable",
        "versions",
        ["space", "name", "as_of", "number"],
        sqlite_where=servable,
        postgresql_where=servable,
    )


def _add_events() -> None:
    op.add_column("attempts", sa.Column("events", sa.Integer, nullable=False, server_default="0"))
    op.create_table(
        "scalars",
        sa.Column("id", sa.Integer, nullable=False),
        _job_id("scalars"),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("count", sa.BigInteger, nullable=False),
        sa.Column("latest", sa.Double),
        sa.PrimaryKeyConstraint("id", name="pk_scalars"),
        sa.UniqueConstraint("job_id", "name", name="uq_scalars_job_id_name"),
    )
    op.create_table(
        "points",
        sa.Column(
            "scalar_id", sa.Integer, sa.ForeignKey("scalars.id", name="fk_points_scalar_id"), nullable=False
        ),
        sa.Column("level", sa.SmallInteger, nullable=False),
        sa.Column("number", sa.BigInteger, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("step", sa.BigInteger, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        *(sa.Column(name, sa.Double) for name in ("mean", "low", "high")),
        sa.PrimaryKeyConstraint("scalar_id", "level", "number", name="pk_points"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "exhibits",
        _job_id("exhibits"),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("updated", sa.DateTime, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("job_id", "name", name="pk_exhibits"),
    )


def _job_id(table: str) -> sa.Column[int]:
    return sa.Column(
        "job_id", sa.Integer, sa.ForeignKey("jobs.id", name=f"fk_{table}_job_id"), nullable=False
    )
