"""What the planner is told of a cluster, and what it answers."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from starloom.spec.resources import CPU, SLOT, Priority

#: How many workers are on each node.
Placement = dict[str, int]


class Amounts(NamedTuple):
    gpus: int = 0
    millicores: int = 0
    memory: int = 0
    rdma: int = 0
    #: Pods on a node, or jobs on the server's own machine.
    slots: int = 0


class Shape(NamedTuple):
    """What one worker needs."""

    #: What its quota is counted in: a GPU type, `CPU` or `SLOT`.
    kind: str
    need: Amounts

    @property
    def size(self) -> int:
        """In GPUs, thousandths of a core, or slots."""
        return self.need.gpus or self.need.millicores or self.need.slots


def in_sizes(kind: str, quota: int) -> int:
    return quota * 1000 if kind == CPU else quota


@lru_cache(maxsize=1024)
def in_words(kind: str, size: float) -> str:
    count = size / in_sizes(kind, 1)
    noun = {CPU: "core", SLOT: "job slot", "gpu": "GPU"}.get(kind, f"{kind} GPU")
    return f"{count:g} {noun}{'' if count == 1 else 's'}"


class Node(NamedTuple):
    name: str
    capacity: Amounts
    #: The kinds of worker that it runs.
    kinds: frozenset[str]
    switch: str = ""
    #: By pods that are not ours.
    taken: Amounts = Amounts()
    #: Why jobs must leave it, such as "is cordoned".
    closed: str | None = None


@dataclass(frozen=True, eq=False)
class Demand:
    """A job that waits or runs. A lower id is an older job."""

    id: int
    space: str
    shape: Shape
    min_workers: int
    max_workers: int
    priority: Priority
    #: When it began to wait, or to run.
    since: float
    #: How long it had waited before that, in all.
    waited: float = 0.0
    #: Empty while it waits.
    placement: Placement = field(default_factory=dict)
    #: It has been asked to stop, and still holds its place.
    is_leaving: bool = False
    is_endless: bool = False
    #: The image of the warm workers that could run it.
    image: str | None = None

    @cached_property
    def workers(self) -> int:
        """Those that it has, or the fewest that it needs."""
        return sum(self.placement.values()) or self.min_workers

    @cached_property
    def size(self) -> int:
        return self.workers * self.shape.size

    @cached_property
    def account(self) -> tuple[str, str]:
        return self.space, self.shape.kind


class Pool(NamedTuple):
    """Warm workers. They get only what no job wants, within their space's quota."""

    space: str
    image: str
    shape: Shape
    wanted: int
    placement: Placement


@dataclass(frozen=True)
class Cluster:
    nodes: Sequence[Node]
    jobs: Sequence[Demand] = ()
    #: By space and kind. A kind of which no space has a quota is not rationed.
    quotas: Mapping[tuple[str, str], int] = field(default_factory=dict)
    pools: Sequence[Pool] = ()
    #: From the plan before.
    promised: Collection[int] = ()
    now: float = 0.0
    #: How long a job lets later ones pass it.
    patience: float = 6 * 3600.0
    #: How long a job runs before it is restarted with more workers.
    grow_after: float = 300.0

    @property
    def rationed(self) -> set[str]:
        return {kind for _, kind in self.quotas}

    def quota(self, account: tuple[str, str]) -> float:
        """In the units of `Shape.size`."""
        return in_sizes(account[1], self.quotas.get(account, 0)) if account[1] in self.rationed else math.inf


@dataclass
class Plan:
    starts: dict[int, Placement] = field(default_factory=dict)
    #: Why each of these jobs must save its place and queue again.
    evictions: dict[int, str] = field(default_factory=dict)
    #: Why each other queued job waits.
    waits: dict[int, str] = field(default_factory=dict)
    #: The jobs for which others are leaving. The next plan serves them first.
    promised: set[int] = field(default_factory=set)
    #: Where warm workers should be, by space and image.
    pools: dict[tuple[str, str], Placement] = field(default_factory=dict)
