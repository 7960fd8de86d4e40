"""The backend that runs workers as processes on this machine."""

import fcntl
import os
import signal
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from starloom.cluster.backend import Cursor, Handle, Observation, Request
from starloom.cluster.pool import Pool, spawn
from starloom.cluster.state import Amounts, Cluster, Node, Placement, Shape
from starloom.errors import SpecError
from starloom.spec.access import Credentials
from starloom.spec.attempt_folder import AttemptFolder
from starloom.spec.resources import SLOT, Layout, Resources
from starloom.spec.work import STOP_GRACE_SECONDS, Assignment, Failure, Outcome, Progress

_LOG_PAGE_BYTES = 256 * 2**10
_VANISHED = Outcome(
    failure=Failure(cause="crash", message="The workers' launcher was killed, or never started.")
)


class LocalBackend:
    """A launcher holds its folder's lock for as long as it lives, so any later server can tell."""

    is_admitted_elsewhere = False

    def __init__(self, root: Path, slots: int, *, warm: bool = True) -> None:
        self._root, self._slots = root, slots
        self._pool = Pool(root) if warm else None
        self._is_tidy = False

    def warm_up(self) -> None:
        """Start the pool now, and not with the first job."""
        if self._pool:
            self._pool.warm_up()

    def survey(self) -> Cluster:
        return Cluster([Node("local", Amounts(slots=self._slots), frozenset([SLOT]))])

    def settle(self, resources: Resources) -> Resources:
        if resources.gpu:
            raise SpecError("resources.gpu: this server runs workers on its own machine's processor.")
        return resources

    def check_reach(self, space: str, paths: Collection[str]) -> None:
        """Its workers see what the server does."""

    def request(self, resources: Resources, *, is_background: bool) -> Request:
        """A job's workers share one slot, however many they are.

        A stream would hold a slot for good, and would pile up deltas while its compaction waited for one.
        """
        return Request(Shape(SLOT, Amounts(slots=0 if is_background else 1)))

    def lay_out(self, resources: Resources, placement: Placement) -> Layout:
        return Layout(workers=resources.workers, placement=placement)

    def start(self, attempt: Handle, assignment: Assignment, credentials: Credentials) -> None:
        folder = self._folder(attempt)
        if folder.assignment.exists():
            return
        folder.prepare(assignment, credentials)
        with (folder.path / "lock").open("w") as lock, folder.log.open("a") as log:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self._pool:
                self._pool.launch(attempt.name, lock, log)
            else:
                spawn("launcher", folder.path, lock.fileno(), cwd=folder.path, stdout=log, stderr=log)

    def observe(self, attempt: Handle, cursor: Cursor) -> Observation:
        folder, offset = self._folder(attempt), cursor.get("offset", 0)
        progress, outcome, lines = None, None, []
        if not _is_alive(folder):
            outcome = _VANISHED
            # After a power cut the file may be there and empty.
            with suppress(FileNotFoundError, ValueError):
                outcome = Outcome.model_validate_json(folder.outcome.read_bytes())
        with suppress(FileNotFoundError, ValueError):
            progress = Progress.model_validate_json(folder.progress.read_bytes())
        with suppress(FileNotFoundError), folder.log.open("rb") as log:
            log.seek(offset)
            lines = [line for line in log.readlines(_LOG_PAGE_BYTES) if line.endswith(b"\n")]
            outcome = None if log.read(1) else outcome
        text = [line[:-1].decode(errors="replace") for line in lines]
        return Observation(progress, outcome, text, {"offset": offset + sum(map(len, lines))})

    def stop(self, attempt: Handle) -> None:
        folder = self._folder(attempt)
        if not _is_alive(folder):
            return
        if not folder.stop.exists():
            folder.stop.touch()
        elif time.time() - folder.stop.stat().st_mtime > STOP_GRACE_SECONDS + 5:
            with suppress(ProcessLookupError, FileNotFoundError):
                os.killpg(int(folder.pid.read_text()), signal.SIGKILL)

    def renew(self, attempt: Handle, credentials: Credentials) -> None:
        if _is_alive(folder := self._folder(attempt)):
            folder.write_credentials(credentials)

    def release(self, attempt: Handle) -> None:
        self._folder(attempt).clear()

    def tidy(self, active: Collection[str], pools: Mapping[tuple[str, str], Placement]) -> None:
        """Only a server before this one can have left anything."""
        if not self._is_tidy:
            for path in self._root.glob("*/"):
                if path.name not in active:
                    AttemptFolder(path).clear()
            self._is_tidy = True

    def _folder(self, attempt: Handle) -> AttemptFolder:
        return AttemptFolder(self._root / attempt.name)


def _is_alive(folder: AttemptFolder) -> bool:
    try:
        with (folder.path / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
