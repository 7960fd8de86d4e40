import sqlite3
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, nullcontext

import pytest
import sqlalchemy
from sqlalchemy.orm import Session

from starloom.cli.airflow_sqlite import CONNECT_ARGUMENTS


@pytest.mark.parametrize(
    ("arguments", "outcome", "rows"),
    [
        (CONNECT_ARGUMENTS, nullcontext(), ["backfill", "heartbeat"]),
        ({}, pytest.raises(sqlalchemy.exc.OperationalError, match="locked"), ["heartbeat"]),
    ],
    ids=["ours", "stock"],
)
def test_a_savepoint_that_reads_and_then_writes_outlives_another_writer(tmp_path, arguments, outcome, rows):
    def run(script):
        with closing(sqlite3.connect(tmp_path / "db", timeout=60)) as other:
            other.executescript(script)

    run("PRAGMA journal_mode=WAL; CREATE TABLE runs (name)")
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path / 'db'}", connect_args=arguments)
    read = sqlalchemy.text("SELECT name FROM runs")
    with ThreadPoolExecutor() as pool, Session(engine) as session, outcome, session.begin_nested():
        session.execute(read).all()
        wait([pool.submit(run, "INSERT INTO runs VALUES ('heartbeat')")], 0.5 if arguments else None)
        session.execute(sqlalchemy.text("INSERT INTO runs VALUES ('backfill')"))
    with Session(engine) as session:
        assert session.scalars(read).all() == rows
