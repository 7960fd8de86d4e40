"""The files through which a backend, a launcher and its workers talk on one machine."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from starloom.home import write_private
from starloom.spec.access import REVEAL, Credentials
from starloom.spec.work import Assignment


@dataclass(frozen=True)
class AttemptFolder:
    path: Path

    def prepare(self, assignment: Assignment, credentials: Credentials) -> None:
        write_private(self.assignment, assignment.model_dump_json())
        self.write_credentials(credentials)

    def write_credentials(self, credentials: Credentials) -> None:
        write_private(self.credentials, credentials.model_dump_json(context=REVEAL))

    def read_credentials(self) -> Credentials:
        return Credentials.model_validate_json(self.credentials.read_bytes())

    @property
    def assignment(self) -> Path:
        return self.path / "assignment.json"

    @property
    def credentials(self) -> Path:
        """Removed when the attempt ends."""
        return self.path / "credentials.json"

    @property
    def code(self) -> Path:
        return self.path / "code"

    @property
    def scratch(self) -> Path:
        """Mounted inputs, and a command's checkpoints on their way. Removed when the attempt ends."""
        return self.path / "scratch"

    def clear(self) -> None:
        """Remove what must not outlast the attempt."""
        self.credentials.unlink(missing_ok=True)
        shutil.rmtree(self.scratch, ignore_errors=True)

    @property
    def log(self) -> Path:
        """Every worker's output, each line marked with its rank."""
        return self.path / "log"

    @property
    def pid(self) -> Path:
        """Of the launcher, which leads the process group of its workers."""
        return self.path / "pid"

    @property
    def progress(self) -> Path:
        return self.path / "progress.json"

    @property
    def stop(self) -> Path:
        """Made by the backend, to ask the workers to save their place and leave."""
        return self.path / "stop"

    @property
    def outcome(self) -> Path:
        """Written last, by the launcher."""
        return self.path / "outcome.json"

    def pulse_of(self, rank: int) -> Path:
        return self.path / f"pulse-{rank}"

    def last_pulse_of(self, rank: int) -> float:
        return path.stat().st_mtime if (path := self.pulse_of(rank)).exists() else 0.0

    def outcome_of(self, rank: int) -> Path:
        return self.path / f"outcome-{rank}.json"

    def stack_of(self, rank: int) -> Path:
        return self.path / f"stack-{rank}"

    def nccl_log_of(self, rank: int) -> Path:
        return self.path / f"nccl-{rank}.log"
