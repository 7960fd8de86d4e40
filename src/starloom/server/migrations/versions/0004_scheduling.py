"""Quotas and layouts. Progress and logs move into the catalog, where every server can read them."""

import sqlalchemy as sa
from alembic import context, op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "quotas",
        sa.Column("space", sa.String, sa.ForeignKey("spaces.name", name="fk_quotas_space"), nullable=False),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("amount", sa.Integer, nullable=False),
        sa.PrimaryKeyConstraint("space", "kind", name="pk_quotas"),
    )
    pieces = op.create_table(
        "log_pieces",
        sa.Column(
            "job_id", sa.Integer, sa.ForeignKey("jobs.id", name="fk_log_pieces_job_id"), nullable=False
        ),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("start", sa.BigInteger, nullable=False),
        sa.Column("text", sa.String, nullable=False),
        sa.PrimaryKeyConstraint("job_id", "attempt", "start", name="pk_log_pieces"),
    )
    op.add_column("jobs", sa.Column("ready", sa.DateTime))
    op.add_column("jobs", sa.Column("waited", sa.Double, nullable=False, server_default="0"))
    op.add_column("attempts", layout := sa.Column("layout", sa.JSON, nullable=False, server_default="{}"))
    op.add_column("attempts", sa.Column("eviction", sa.String))
    op.add_column("attempts", sa.Column("progress", sa.JSON))
    op.add_column("attempts", sa.Column("log_cursor", sa.JSON, nullable=False, server_default="{}"))
    op.add_column("attempts", sa.Column("log_size", sa.BigInteger, nullable=False, server_default="0"))

    attempts = sa.table(
        "attempts", *map(sa.column, ("job_id", "number", "ended")), sa.column(layout.name, sa.JSON)
    )
    jobs = sa.table("jobs", sa.column("id"), sa.column("uid"), sa.column("resources", sa.JSON))
    query = sa.select(attempts, jobs).join(jobs, jobs.c.id == attempts.c.job_id)
    for row in op.get_bind().execute(query).all():
        its = attempts.update().filter_by(job_id=row.job_id, number=row.number)
        op.execute(its.values(layout={"workers": row.resources["workers"], "placement": {"local": 1}}))
        # The controller takes the log of an attempt that has not ended.
        log = (
            context.config.attributes["folder"] / "attempts" / f"{row.job_id}-{row.uid}-{row.number}" / "log"
        )
        if row.ended and log.exists() and (text := log.read_text(errors="replace")):
            op.execute(pieces.insert().values(job_id=row.job_id, attempt=row.number, start=0, text=text))
