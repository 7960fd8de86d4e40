"""PostgreSQL."""

import os
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg

from tests.testbed.server import SECRET, Server, reserve_port

_PROGRAMS = Path("/usr/lib/postgresql/15/bin")
#: It refuses to run as root. In a user namespace it seems not to, and can still reach its folder.
_AS_USER = ("unshare", "--map-user=1000", "--map-group=1000")


class Postgres(Server):
    def __init__(self, folder, host="127.0.0.1"):
        super().__init__(folder)
        self._host, self._port, self._data = host, reserve_port(), self.folder / "data"
        self._environment = {"PATH": os.defpath, "LANG": "C.UTF-8"}

    def make_database(self):
        """Gives its URL."""
        self.execute(f"CREATE DATABASE {(name := f't{uuid.uuid4().hex}')}")
        return self._url(name)

    def execute(self, statement):
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.description and cursor.fetchall()

    def stop(self):
        # Its backends would outlive it, and keep the next one from starting.
        children = [
            child for daemon in self._daemons.values() for child in psutil.Process(daemon.pid).children()
        ]
        super().stop()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, 10)

    def _url(self, database):
        return f"postgresql://starloom:{SECRET}@{self._host}:{self._port}/{database}"

    def _create(self):
        (password := self.folder / "password").write_text(SECRET)
        login = ["--username", "starloom", "--pwfile", password, "--auth", "scram-sha-256"]
        self._run(*_AS_USER, _PROGRAMS / "initdb", "--no-sync", *login, self._data)
        (self._data / "pg_hba.conf").write_text("host all all all scram-sha-256\n")

    def _start(self):
        address = ["-h", self._host, "-p", str(self._port), "-k", ""]
        self._start_daemon("postgres", *_AS_USER, _PROGRAMS / "postgres", "-D", self._data, "-F", *address)
        self._wait_until(self._answers)

    def _answers(self):
        with suppress(psycopg.OperationalError):
            return self.execute("SELECT 1")
