"""What the controller needs from whatever runs workers."""

from dataclasses import dataclass
from typing import Protocol

from starloom.cluster.planner import Capacity
from starloom.spec.access import Credentials
from starloom.spec.work import Assignment, Outcome, Progress


@dataclass(frozen=True)
class Observation:
    progress: Progress | None
    #: None while any of the attempt's processes may still be running.
    outcome: Outcome | None


class Backend(Protocol):
    """Attempts go by a name that is never reused. Every call may be repeated, by a new server too."""

    def capacity(self) -> Capacity: ...

    def start(self, name: str, assignment: Assignment, credentials: Credentials) -> None: ...

    def observe(self, name: str) -> Observation:
        """Changes nothing. An attempt that was never started, or has vanished, has failed."""

    def stop(self, name: str) -> None:
        """Ask the workers to save their place and leave, and kill them if they do not."""

    def renew(self, name: str, credentials: Credentials) -> None:
        """Give running workers new credentials, which they read when a link has expired."""

    def release(self, name: str) -> None:
        """Remove what an ended attempt was given, such as its secrets. Its log stays."""

    def read_log(self, name: str, offset: int) -> tuple[list[str], int]:
        """Some whole lines from `offset` on, and the offset after them."""
