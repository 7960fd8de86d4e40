"""What the controller needs from whatever runs workers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from starloom.cluster.channel import Channel
from starloom.cluster.state import Cluster, Placement, Shape
from starloom.spec.access import Credentials
from starloom.spec.resources import Layout, Resources
from starloom.spec.work import Assignment, Outcome, Progress

#: How much of a log has been read, in the backend's own terms.
Cursor = Mapping[str, int]


@dataclass(frozen=True)
class Handle:
    """An attempt."""

    #: Never reused.
    name: str
    space: str
    layout: Layout
    channel: Channel


class Request(NamedTuple):
    """A job's resources, in the planner's terms."""

    shape: Shape
    min_workers: int = 1
    max_workers: int = 1
    #: The image of the warm workers that could run it.
    image: str | None = None


@dataclass(frozen=True)
class Observation:
    progress: Progress | None = None
    #: None while the attempt goes on, or has more of its log to give.
    outcome: Outcome | None = None
    #: The lines after the cursor that was given, and the cursor after them.
    log: list[str] = field(default_factory=list)
    cursor: Cursor = field(default_factory=dict)
    #: Why its workers have not started yet.
    delay: str | None = None


class Backend(Protocol):
    """Every call may be repeated, by a new server too. Calls about different attempts may overlap."""

    #: Whether something other than our planner decides which jobs start.
    is_admitted_elsewhere: bool

    def survey(self) -> Cluster:
        """Its nodes and warm workers, without waiting. Raises `UnavailableError` if they are not known."""

    def settle(self, resources: Resources) -> Resources:
        """Decide what a new job left open. Refuses what it does not have."""

    def check_reach(self, space: str, paths: Collection[str]) -> None:
        """Refuse paths that the space's workers would not see."""

    def request(self, resources: Resources, *, is_background: bool) -> Request:
        """Streams and compactions run in the background."""

    def lay_out(self, resources: Resources, placement: Placement) -> Layout:
        """The placement is empty if the job is admitted elsewhere."""

    def start(self, attempt: Handle, assignment: Assignment, credentials: Credentials) -> None: ...

    def observe(self, attempt: Handle, cursor: Cursor) -> Observation | None:
        """None if there is no news. An attempt that was never started, or has vanished, has failed."""

    def stop(self, attempt: Handle) -> None:
        """Ask the workers to save their place and leave, and kill them if they do not."""

    def renew(self, attempt: Handle, credentials: Credentials) -> None:
        """Give running workers new links, which they read when one has expired."""

    def release(self, attempt: Handle) -> None:
        """Remove what an ended attempt was given, such as its secrets."""

    def tidy(self, active: Collection[str], pools: Mapping[tuple[str, str], Placement]) -> None:
        """Remove what other attempts than these have left, and keep these warm workers."""
