"""What is free on each node, and where a job's workers would best go."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from starloom.cluster.state import Amounts, Demand, Node, Placement, Shape

Counts = npt.NDArray[Any]

#: How many workers fit on a node if they need nothing.
_ANY_NUMBER = 2**20
#: What fits is kept up to date for this many shapes, and worked out afresh for the rest.
_SHAPES_KEPT = 6


class Room:
    def __init__(self, nodes: Sequence[Node], free: Counts) -> None:
        """`free` has a row for each of the `Amounts`, and a column for each node."""
        self._nodes, self._free = nodes, free
        self._index = {node.name: i for i, node in enumerate(nodes)}
        switches: dict[str, int] = {}
        self._switch = np.array([switches.setdefault(n.switch, len(switches)) for n in nodes], np.intp)
        self._limits: dict[str, Counts] = {}
        self._fits: dict[Shape, Counts] = {}
        self._totals: dict[Shape, int] = {}

    @classmethod
    def of(cls, nodes: Sequence[Node]) -> Self:
        """Before any job of ours."""
        amounts = np.array([(*n.capacity, *n.taken) for n in nodes], float).reshape(-1, 2, len(Amounts()))
        return cls(nodes, np.ascontiguousarray((amounts[:, 0] - amounts[:, 1]).T))

    def without(self, jobs: Iterable[Demand]) -> "Room":
        """A copy, less what these jobs hold."""
        held: dict[Shape, list[int]] = {}
        for job in jobs:
            if (counts := held.get(job.shape)) is None:
                counts = held[job.shape] = [0] * len(self._nodes)
            for name, workers in job.placement.items():
                if name in self._index:
                    counts[self._index[name]] += workers
        room = object.__new__(Room)
        vars(room).update(vars(self), _fits={}, _totals={})
        room._free = self._free - sum(np.outer(shape.need, counts) for shape, counts in held.items())
        return room

    def total(self, shape: Shape) -> int:
        """How many workers fit."""
        if shape not in self._totals:
            self._count(shape)
        return self._totals[shape]

    def on(self, node: str, shape: Shape) -> int:
        return int(self._count(shape)[self._index[node]]) if node in self._index else 0

    def take(self, shape: Shape, placement: Placement, sign: int = 1) -> None:
        for name, workers in placement.items():
            if (i := self._index.get(name)) is not None:
                left = zip(self._free[:, i].tolist(), shape.need, strict=True)
                self._set(i, [free - sign * workers * need for free, need in left])

    def give_back(self, shape: Shape, placement: Placement) -> None:
        self.take(shape, placement, -1)

    def limit_to(self, other: "Room", nodes: Iterable[str]) -> None:
        for i in map(self._index.__getitem__, nodes):
            self._set(i, list(map(min, self._free[:, i].tolist(), other._free[:, i].tolist())))

    def place(self, shape: Shape, workers: int) -> Placement:
        """One node, or else the fewest switches. Always the tightest fit, which leaves whole nodes free."""
        fits = self._count(shape)
        by_switch = np.bincount(self._switch, fits)
        if len(roomy := (fits >= workers).nonzero()[0]):
            # Workers without a GPU keep away from free GPUs, whose own workers will need the cores.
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

    def _count(self, shape: Shape) -> Counts:
        if shape not in self._fits:
            if len(self._fits) == _SHAPES_KEPT:
                del self._totals[self._fits.popitem()[0]]
            fits = self._limit(shape.kind)
            for free, need in zip(self._free, shape.need, strict=True):
                if need:
                    fits = np.minimum(fits, free / need)
            self._fits[shape] = np.maximum(fits, 0).astype(np.int64)
            self._totals[shape] = int(self._fits[shape].sum())
        return self._fits[shape]

    def _limit(self, kind: str) -> Counts:
        if kind not in self._limits:
            runs = [kind in node.kinds and not node.closed for node in self._nodes]
            self._limits[kind] = np.array(runs, float) * _ANY_NUMBER
        return self._limits[kind]

    def _set(self, i: int, free: list[float]) -> None:
        self._free[:, i] = free
        for shape, fits in self._fits.items():
            count = self._limits[shape.kind].item(i)
            for has, need in zip(free, shape.need, strict=True):
                if need and has < need * count:
                    count = max(0, has // need)
            self._totals[shape] += int(count) - fits.item(i)
            fits[i] = count


def _tightest(rooms: Counts, wanted: int) -> dict[int, int]:
    """Shares of the fewest rooms: the largest ones, and for the rest the smallest that holds it."""
    order = np.argsort(-rooms, kind="stable")
    sizes = rooms[order]
    shares: dict[int, int] = {}
    while sizes[len(shares)] < wanted:
        wanted -= (share := int(sizes[len(shares)]))
        shares[int(order[len(shares)])] = share
    return shares | {int(order[np.count_nonzero(sizes >= wanted) - 1]): wanted}
