"""`starloom up`: Airflow and the server on this machine."""

import os
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import httpx
import typer
from filelock import FileLock, Timeout
from pydantic import SecretStr

from starloom.cli.local_airflow import WATCHER, LocalAirflow
from starloom.cli.output import AsJson, err, show
from starloom.cli.processes import interrupt_on_signals, stop_trees
from starloom.client import Client, local_server
from starloom.errors import SpecError, StarloomError
from starloom.home import home
from starloom.spec.api import AirflowLogin
from starloom.spec.people import ADMIN, check_user_name

_START_SECONDS = 180
_HOST = "127.0.0.1"


def up(
    port: Annotated[int, typer.Option(min=1, max=65535, help="Airflow's port.")] = 8080,
    dags: Annotated[
        Path | None, typer.Option(file_okay=False, help="Your own DAGs. By default dags/ in the home.")
    ] = None,
    login: Annotated[
        list[str] | None, typer.Option(metavar="USER", help="Let this user log in to Airflow too. Repeat it.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run Airflow and the server on loopback, with the example DAGs, until Ctrl-C."""
    viewers = list(map(check_user_name, login or []))
    if taken := {ADMIN, WATCHER}.intersection(viewers):
        raise SpecError(f'--login: "{min(taken)}" has a login already.')
    dags = (dags or home() / "dags").absolute()
    dags.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(home() / "up.lock", blocking=False):
            _check_free(port)
            _run(LocalAirflow(home() / "airflow", f"http://{_HOST}:{port}", dags, viewers), port, as_json)
    except Timeout:
        raise StarloomError(f"`starloom up` is already running for {home()}.") from None


def _check_free(port: int) -> None:
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        raise StarloomError(
            f"Airflow cannot use port {port}: {os.strerror(error.errno or 0)}. Choose another with --port."
        ) from None


def _run(airflow: LocalAirflow, port: int, as_json: bool) -> None:
    interrupt_on_signals()
    client = Client()
    parts: dict[str, subprocess.Popen[bytes]] = {}
    try:
        with suppress(KeyboardInterrupt):
            with err.status("Starting Airflow"):
                client.health()
                airflow.prepare()
                for command in (
                    ["api-server", "--host", _HOST, "--port", str(port)],
                    # The servers for logs would listen on every interface. Logs are read from disk instead.
                    ["scheduler", "--skip-serve-logs"],
                    ["triggerer", "--skip-serve-logs"],
                    ["dag-processor"],
                ):
                    parts[command[0]] = airflow.start(*command)
                _wait_until_healthy(airflow, parts)
            password = SecretStr(airflow.passwords[WATCHER])
            client.watch_airflow(AirflowLogin(url=airflow.url, username=WATCHER, password=password))
            login = {"airflow": airflow.url, "username": "admin", "password": airflow.passwords["admin"]}
            others = {name: airflow.passwords[name] for name in airflow.viewers}
            show(login | {"logins": others, "dags": str(airflow.dags), "logs": str(airflow.folder)}, as_json)
            err.print("Press Ctrl-C to stop.")
            while True:
                time.sleep(1)
                _check_alive(airflow, parts)
                # Keeps a local server from exiting for idleness, and starts another if it died.
                with suppress(StarloomError):
                    client.health()
    finally:
        with err.status("Stopping"):
            stop_trees(parts.values())
            local_server.stop()


def _wait_until_healthy(airflow: LocalAirflow, parts: dict[str, subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        _check_alive(airflow, parts)
        with suppress(httpx.HTTPError):
            answer = httpx.get(f"{airflow.url}/api/v2/monitor/health", trust_env=False).raise_for_status()
            if all(part["status"] == "healthy" for part in answer.json().values()):
                return
        time.sleep(0.5)
    raise StarloomError(f"Airflow did not start within {_START_SECONDS} s. Its logs are in {airflow.folder}.")


def _check_alive(airflow: LocalAirflow, parts: dict[str, subprocess.Popen[bytes]]) -> None:
    for name, process in parts.items():
        if process.poll() is not None:
            raise StarloomError(f"Airflow's {name} has exited. See {airflow.log_of(name)}.")
