"""The backend that runs workers as processes on this machine."""

import fcntl
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from starloom.cluster.backend import Observation
from starloom.cluster.planner import Capacity
from starloom.cluster.pool import Pool, spawn
from starloom.spec.access import Credentials
from starloom.spec.attempt_folder import AttemptFolder
from starloom.spec.work import STOP_GRACE_SECONDS, Assignment, Failure, Outcome, Progress

_LOG_PAGE_BYTES = 256 * 2**10
_VANISHED = Outcome(
    failure=Failure(cause="crash", message="The workers' launcher was killed, or never started.")
)


class LocalBackend:
    """A launcher holds its folder's lock for as long as it lives, so any later server can tell."""

    def __init__(self, root: Path, slots: int, *, warm: bool = True) -> None:
        self._root, self._slots = root, slots
        self._pool = Pool(root) if warm else None

    def warm_up(self) -> None:
        """Start the pool now, and not with the first job."""
        if self._pool:
            self._pool.warm_up()

    def capacity(self) -> Capacity:
        return Capacity(self._slots)

    def start(self, name: str, assignment: Assignment, credentials: Credentials) -> None:
        folder = self._folder(name)
        if folder.assignment.exists():
            return
        folder.prepare(assignment, credentials)
        with (folder.path / "lock").open("w") as lock, folder.log.open("a") as log:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self._pool:
                self._pool.launch(name, lock, log)
            else:
                spawn("launcher", folder.path, lock.fileno(), cwd=folder.path, stdout=log, stderr=log)

    def observe(self, name: str) -> Observation:
        folder = self._folder(name)
        outcome = None
        if not _is_alive(folder):
            outcome = _VANISHED
            # After a power cut the file may be there and empty.
            with suppress(FileNotFoundError, ValueError):
                outcome = Outcome.model_validate_json(folder.outcome.read_bytes())
        with suppress(FileNotFoundError, ValueError):
            return Observation(Progress.model_validate_json(folder.progress.read_bytes()), outcome)
        return Observation(None, outcome)

    def stop(self, name: str) -> None:
        folder = self._folder(name)
        if not _is_alive(folder):
            return
        if not folder.stop.exists():
            folder.stop.touch()
        elif time.time() - folder.stop.stat().st_mtime > STOP_GRACE_SECONDS + 5:
            with suppress(ProcessLookupError, FileNotFoundError):
                os.killpg(int(folder.pid.read_text()), signal.SIGKILL)

    def renew(self, name: str, credentials: Credentials) -> None:
        if _is_alive(folder := self._folder(name)):
            folder.write_credentials(credentials)

    def release(self, name: str) -> None:
        self._folder(name).credentials.unlink(missing_ok=True)

    def read_log(self, name: str, offset: int) -> tuple[list[str], int]:
        with suppress(FileNotFoundError), self._folder(name).log.open("rb") as log:
            log.seek(offset)
            lines = [line for line in log.readlines(_LOG_PAGE_BYTES) if line.endswith(b"\n")]
            return [line[:-1].decode(errors="replace") for line in lines], offset + sum(map(len, lines))
        return [], offset

    def _folder(self, name: str) -> AttemptFolder:
        return AttemptFolder(self._root / name)


def _is_alive(folder: AttemptFolder) -> bool:
    try:
        with (folder.path / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
