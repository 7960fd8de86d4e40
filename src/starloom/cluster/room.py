"""What is free on each node, and where a job's workers would best go."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from starloom.cluster.state import Amounts, Demand, Node, Placement, Shape

Counts = npt.NDArray[Any]

#: How many workers fit on a node if they need nothing.
_ANY_NUMBER = 2**20
#: After more changes than this, counting every node afresh is quicker than following them.
_FEW_CHANGES = 6
_SHAPES_KEPT = 64


@dataclass(slots=True)
class _Count:
    """How many workers of a shape fit on each node, and in all, after so many changes."""

    fits: Counts
    total: int
    changes: int


class Room:
    def __init__(self, nodes: Sequence[Node], free: Counts) -> None:
        """`free` has a row for each of the `Amounts`, and a column for each node."""
        self._nodes, self._free = nodes, free
        self._index = {node.name: i for i, node in enumerate(nodes)}
        switches: dict[str, int] = {}
        self._switch = np.array([switches.setdefault(n.switch, len(switches)) for n in nodes], np.intp)
        self._is_plain = np.array([not node.capacity.gpus for node in nodes], bool)
        self._limits: dict[str, Counts] = {}
        self._counts: dict[Shape, _Count] = {}
        self._changed: list[int] = []

    @classmethod
    def of(cls, nodes: Sequence[Node]) -> Self:
        """Before any job of ours."""
        amounts = np.array([(*n.capacity, *n.taken) for n in nodes], float).reshape(-1, 2, len(Amounts()))
        return cls(nodes, np.ascontiguousarray((amounts[:, 0] - amounts[:, 1]).T))

    @classmethod
    def at_best(cls, nodes: Sequence[Node]) -> Self:
        """With every node in service, and no pod on any."""
        return cls.of([node._replace(taken=Amounts(), closed=None) for node in nodes])

    def without(self, jobs: Iterable[Demand]) -> "Room":
        """A copy, less what these jobs hold."""
        held: dict[Shape, list[int]] = {}
        for job in jobs:
            if (counts := held.get(job.shape)) is None:
                counts = held[job.shape] = [0] * len(self._nodes)
            for name, workers in job.placement.items():
                if name in self._index:
                    counts[self._index[name]] += workers
        room = copy(self)
        room._counts, room._changed = {}, []
        room._free = self._free - sum(np.outer(shape.need, counts) for shape, counts in held.items())
        return room

    def total(self, shape: Shape) -> int:
        """How many workers fit."""
        return self._count(shape).total

    def on(self, node: str, shape: Shape) -> int:
        return int(self._count(shape).fits[self._index[node]]) if node in self._index else 0

    def take(self, shape: Shape, placement: Placement, sign: int = 1) -> None:
        for name, workers in placement.items():
            if (i := self._index.get(name)) is not None:
                left = zip(self._free[:, i].tolist(), shape.need, strict=True)
                self._free[:, i] = [free - sign * workers * need for free, need in left]
                self._changed.append(i)

    def give_back(self, shape: Shape, placement: Placement) -> None:
        self.take(shape, placement, -1)

    def limit_to(self, other: "Room", nodes: Iterable[str]) -> None:
        for i in map(self._index.__getitem__, nodes):
            own = self._free[:, i].tolist()
            if (least := list(map(min, own, other._free[:, i].tolist()))) != own:
                self._free[:, i] = least
                self._changed.append(i)

    def place(self, shape: Shape, workers: int) -> Placement:
        """One node, or else the fewest switches. Always the tightest fit, which leaves whole nodes free."""
        fits = self._count(shape).fits
        # Workers without a GPU keep away from GPUs, whose own workers will need the cores.
        if not shape.need.gpus and (apart := fits * self._is_plain).sum() >= workers:
            fits = apart
        by_switch = np.bincount(self._switch, fits)
        if len(roomy := (fits >= workers).nonzero()[0]):
            gpus = 0 if shape.need.gpus else self._free[0, roomy] * _ANY_NUMBER
            tightness = (gpus + fits[roomy]) * _ANY_NUMBER + by_switch[self._switch[roomy]]
            return {self._nodes[roomy[tightness.argmin()]].name: workers}
        chosen = np.zeros(len(by_switch), bool)
        chosen[list(_tightest(by_switch, workers))] = True
        nodes = (chosen[self._switch] & (fits > 0)).nonzero()[0]
        fits = fits[nodes]
        # A job's pods are all alike, and GPUs talk fastest within a pod. So shares have a large divisor.
        pod = next(
            n for n in range(fits.max(), 0, -1) if not workers % n and (fits // n).sum() * n >= workers
        )
        shares = _tightest(fits // pod, workers // pod)
        return {self._nodes[nodes[i]].name: pods * pod for i, pods in shares.items()}

    def _count(self, shape: Shape) -> _Count:
        count, changes = self._counts.get(shape), len(self._changed)
        if count is None or changes - count.changes > _FEW_CHANGES:
            if len(self._counts) == _SHAPES_KEPT:
                self._counts.popitem()
            fits = self._limit(shape.kind)
            for row, need in enumerate(shape.need):
                if need:
                    fits = np.minimum(fits, self._free[row] / need)
            fits = np.maximum(fits, 0).astype(np.int64)
            count = self._counts[shape] = _Count(fits, int(fits.sum()), changes)
        elif count.changes < changes:
            for i in self._changed[count.changes :]:
                free = zip(self._free[:, i].tolist(), shape.need, strict=True)
                most = min([self._limits[shape.kind].item(i), *[has / need for has, need in free if need]])
                count.total += (most := max(0, int(most))) - count.fits.item(i)
                count.fits[i] = most
            count.changes = changes
        return count

    def _limit(self, kind: str) -> Counts:
        if kind not in self._limits:
            runs = [kind in node.kinds and not node.closed for node in self._nodes]
            self._limits[kind] = np.array(runs, float) * _ANY_NUMBER
        return self._limits[kind]


def _tightest(rooms: Counts, wanted: int) -> dict[int, int]:
    """Shares of the fewest rooms: the largest ones, and for the rest the smallest that holds it."""
    order = np.argsort(-rooms, kind="stable")
    sizes = rooms[order]
    shares: dict[int, int] = {}
    while sizes[len(shares)] < wanted:
        wanted -= (share := int(sizes[len(shares)]))
        shares[int(order[len(shares)])] = share
    return shares | {int(order[np.count_nonzero(sizes >= wanted) - 1]): wanted}
