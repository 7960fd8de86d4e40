"""SQLite connections with which Airflow's parts wait for each other's writes instead of failing.

A savepoint outside a transaction starts out reading. If another process writes before it does, SQLite
refuses its write at once, whatever the timeout. Airflow makes each run of a backfill that way.
"""

import sqlite3
from typing import Any, Self


class _Cursor(sqlite3.Cursor):
    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        begins = sql.startswith("SAVEPOINT") and not self.connection.in_transaction
        super().execute(sql, parameters)
        # Writing a field that Airflow does not use takes the lock before anything is read.
        return super().execute("PRAGMA user_version = 0") if begins else self


class _Connection(sqlite3.Connection):
    def cursor(self, factory: Any = _Cursor) -> Any:
        return super().cursor(factory)


CONNECT_ARGUMENTS = {"factory": _Connection}
