"""Finding the server of this home, and starting it when there is none."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

from filelock import FileLock, Timeout

from starloom.errors import SpecError, UnavailableError
from starloom.home import SERVER_FILE, SERVER_LOCK, home
from starloom.spec.access import SERVER_SECRETS, environment_without_secrets
from starloom.spec.api import LocalServer
from starloom.spec.work import STOP_GRACE_SECONDS

_START_SECONDS = 90


def is_running() -> bool:
    try:
        with FileLock(home() / SERVER_LOCK, blocking=False):
            # Left by a server that was killed. Its port may be someone else's by now.
            (home() / SERVER_FILE).unlink(missing_ok=True)
            return False
    except Timeout:
        return True


def ensure() -> LocalServer:
    with FileLock(home() / "server-start.lock"):
        started, deadline = None, time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            if is_running():
                with suppress(FileNotFoundError):
                    return LocalServer.model_validate_json((home() / SERVER_FILE).read_bytes())
            elif started is None:
                started = _start()
            elif started.poll() is not None:
                break
            time.sleep(0.02)
    log = home() / "server.log"
    last_words = log.read_text(errors="replace").strip().rpartition("\n")[2] if log.exists() else ""
    raise UnavailableError(
        f"The local server did not start: {last_words} (see {log}, and run `starloom doctor`)"
    )


def stop() -> None:
    """End this home's server, if it runs, once its jobs have saved their place."""
    with suppress(FileNotFoundError, ProcessLookupError):
        if is_running():
            os.kill(LocalServer.model_validate_json((home() / SERVER_FILE).read_bytes()).pid, signal.SIGTERM)
    deadline = time.monotonic() + 2 * STOP_GRACE_SECONDS
    while is_running():
        if time.monotonic() > deadline:
            raise UnavailableError(f"The server has not stopped yet. See {home() / 'server.log'}.")
        time.sleep(0.05)


def _start() -> subprocess.Popen[bytes]:
    if any(os.environ.get(f"STARLOOM_{name}") for name in SERVER_SECRETS):
        raise SpecError("A server with a database or a key of its own is started with `starloom server run`.")
    with (home() / "server.log").open("a") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "starloom.server.main"],
            cwd=home(),
            env=environment_without_secrets() | {"STARLOOM_HOME": str(home())},
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    threading.Thread(target=process.wait, daemon=True).start()
    return process
