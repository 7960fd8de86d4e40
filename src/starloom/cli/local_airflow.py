"""An Airflow of Starloom's own, inside the home, that listens only on loopback."""

import importlib.util
import json
import os
import secrets
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.request import getproxies

from starloom.errors import StarloomError
from starloom.home import home, write_private

#: The user through whom the server asks about tasks.
WATCHER = "starloom"

_AUTH_MANAGER = "airflow.api_fastapi.auth.managers.simple.simple_auth_manager.SimpleAuthManager"


@dataclass
class LocalAirflow:
    folder: Path
    #: Tells this Airflow's jobs from any other's, whether or not an API server listens there.
    url: str
    #: The user's own DAGs, beside the examples.
    dags: Path | None = None
    #: Who may log in besides the administrator. They can look at DAGs, but not change them.
    viewers: Sequence[str] = ()

    def prepare(self) -> None:
        """Create or upgrade its database."""
        if importlib.util.find_spec("airflow") is None:
            raise StarloomError(
                "Airflow is not installed. Install Starloom with its `airflow` or `all` extra."
            )
        if self.start("db", "migrate").wait():
            raise StarloomError(f"Airflow's database could not be prepared. See {self.log_of('db')}.")

    def start(self, command: str, *arguments: str) -> subprocess.Popen[bytes]:
        """In a session of its own, so that it can be stopped with all that it starts."""
        environment = self.environment
        with self.log_of(command).open("a") as log:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "airflow", command, *arguments],
                cwd=self.folder,
                env=environment,
                start_new_session=True,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def log_of(self, command: str) -> Path:
        return self.folder / f"{command}.log"

    @cached_property
    def passwords(self) -> dict[str, str]:
        kept = json.loads(self._password_file.read_text()) if self._password_file.exists() else {}
        passwords = {user: secrets.token_urlsafe(12) for user in ("admin", WATCHER, *self.viewers)} | kept
        write_private(self._password_file, json.dumps(passwords))
        return dict(passwords)

    @cached_property
    def environment(self) -> dict[str, str]:
        """Settings go in variables. Airflow writes its own keys to airflow.cfg on its first run."""
        _ = self.passwords
        folders = {
            "starloom-examples": (Path(__file__).parents[1] / "dags").resolve(),
            "dags-folder": self.dags,
        }
        bundles = [
            {
                "name": name,
                "classpath": "airflow.dag_processing.bundles.local.LocalDagBundle",
                "kwargs": {"path": str(path)},
            }
            for name, path in folders.items()
            if path
        ]
        defaults = {
            "CORE__LOAD_EXAMPLES": "false",
            "CORE__PARALLELISM": "4",
            # Otherwise a DAG file that never says "airflow" is passed over in silence.
            "CORE__DAG_DISCOVERY_SAFE_MODE": "false",
            # A finished task may hold its slot for this long.
            "WORKERS__MIN_HEARTBEAT_INTERVAL": "1",
            "DAG_PROCESSOR__REFRESH_INTERVAL": "10",
            "DAG_PROCESSOR__PARSING_PROCESSES": "1",
        }
        fixed = {
            "API__BASE_URL": self.url,
            "CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "CORE__EXECUTOR": "LocalExecutor",
            "CORE__AUTH_MANAGER": _AUTH_MANAGER,
            "CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "false",
            "CORE__SIMPLE_AUTH_MANAGER_USERS": ",".join(
                ["admin:admin", *(f"{name}:viewer" for name in (WATCHER, *self.viewers))]
            ),
            "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(self._password_file),
            "DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST": json.dumps(bundles),
            # Never the database of another Airflow that the user's shell is set up for.
            "DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{self.folder / 'airflow.db'}",
            "DATABASE__SQL_ALCHEMY_CONNECT_ARGS": "starloom.cli.airflow_sqlite.CONNECT_ARGUMENTS",
        }
        return {
            **{f"AIRFLOW__{name}": value for name, value in defaults.items()},
            **os.environ,
            **{f"AIRFLOW__{name}": value for name, value in fixed.items()},
            "AIRFLOW_HOME": str(self.folder),
            "AIRFLOW_CONFIG": str(self.folder / "airflow.cfg"),
            "STARLOOM_HOME": str(home()),
            "no_proxy": f"127.0.0.1,{getproxies().get('no', '')}",
        }

    @property
    def _password_file(self) -> Path:
        return self.folder / "passwords.json"
