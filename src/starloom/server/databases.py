"""The two databases that hold a catalog. In both, transactions run one at a time."""

from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from starloom.errors import SpecError

#: The numbers of PostgreSQL's advisory locks.
_TURN, _LEAD = 0x534C4D01, 0x534C4D02
#: So that each side soon notices when the other's machine is gone, and its locks go with it.
_KEEPALIVES = {"idle": 10, "interval": 3, "count": 3}


class StandbyError(Exception):
    """Another server runs the controller."""


def sqlite(path: Path) -> Engine:
    path.touch(0o600)
    engine = create_engine(URL.create("sqlite", database=str(path)), connect_args={"timeout": 60})

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _record: Any) -> None:
        connection.isolation_level = None  # we say BEGIN ourselves
        for pragma in ("journal_mode = WAL", "foreign_keys = ON", "secure_delete = ON"):
            connection.execute(f"PRAGMA {pragma}")

    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE"))
    return engine


def postgresql(url: str, *, leading: bool) -> Engine:
    """A leading engine's one connection holds the lead, so a server that has lost that can commit nothing."""
    try:
        parsed = make_url(url.strip())
    except (ArgumentError, ValueError):
        parsed = None
    if parsed is None or parsed.get_backend_name() not in ("postgresql", "postgres"):
        raise SpecError("STARLOOM_DATABASE_URL must look like postgresql://user:password@host/database.")
    timeouts = {f"keepalives_{name}": value for name, value in _KEEPALIVES.items()}
    engine = create_engine(
        parsed.set(drivername="postgresql+psycopg"),
        connect_args=timeouts | {"connect_timeout": 5, "tcp_user_timeout": 20_000},
        pool_size=1,
        max_overflow=0,
        pool_pre_ping=True,
        hide_parameters=True,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _record: Any) -> None:
        for name, value in _KEEPALIVES.items():
            connection.execute(f"SET tcp_keepalives_{name} = {value}")
        # A server that freezes in a transaction must not hold up the others for good.
        connection.execute("SET idle_in_transaction_session_timeout = '60s'")
        connection.execute("SET timezone = 'UTC'")
        connection.commit()

    @event.listens_for(engine, "begin")
    def take_turn(connection: Connection) -> None:
        if leading and not connection.info.get("leads"):
            if not connection.exec_driver_sql(f"SELECT pg_try_advisory_lock({_LEAD})").scalar():
                raise StandbyError
            connection.info["leads"] = True
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_TURN})")

    return engine
