"""Running an assignment here, without a server: for replays, tests and benchmarks."""

import sys
from pathlib import Path
from typing import IO

from starloom.spec.access import Credentials
from starloom.spec.attempt_folder import AttemptFolder
from starloom.spec.work import Assignment, Outcome
from starloom.worker.launcher import Launcher


def run_here(assignment: Assignment, credentials: Credentials, scratch: Path, log: IO[str] | None = None) -> Outcome:
    folder = AttemptFolder(scratch)
    folder.prepare(assignment, credentials)
    return Launcher(folder, log or sys.stderr).run()
