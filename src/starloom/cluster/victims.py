"""Choosing the low jobs that leave so that another fits."""

from collections import defaultdict
from collections.abc import Iterable

from starloom.cluster.room import Room
from starloom.cluster.state import Demand, Shape


class Victims:
    """A job saves its place before it leaves, so what it costs is its size, idle while it restarts."""

    def __init__(self, jobs: Iterable[Demand]) -> None:
        """Of jobs of one size, the last goes first."""
        self._by_size: dict[str, dict[int, dict[Demand, None]]] = defaultdict(lambda: defaultdict(dict))
        self._by_node: dict[str, list[Demand]] = defaultdict(list)
        for job in jobs:
            self._by_size[job.shape.kind][job.size][job] = None
            for node in job.placement:
                self._by_node[node].append(job)

    def clear(self, room: Room, shape: Shape, workers: int) -> list[Demand]:
        """Give `room` what the fewest and smallest jobs hold, none needlessly. Or none, if it cannot fit."""
        chosen: list[Demand] = []
        while (lacking := workers - room.total(shape)) > 0:
            if (job := self._next(shape.kind, lacking * shape.size, chosen)) is None:
                break
            del self._peers(job)[job]
            room.give_back(job.shape, job.placement)
            chosen.append(job)
        # A job may have freed nothing of use, as when its node lacks memory. The last one was needed.
        for job in reversed(chosen[: None if lacking > 0 else -1]):
            room.take(job.shape, job.placement)
            if lacking > 0 or room.total(shape) >= workers:
                chosen.remove(job)
                self._peers(job)[job] = None
            else:
                room.give_back(job.shape, job.placement)
        return chosen

    def _next(self, kind: str, lacking: int, chosen: list[Demand]) -> Demand | None:
        by_size = self._by_size[kind]
        if not (sizes := sorted(size for size, jobs in by_size.items() if jobs)):
            # Jobs of other kinds hold cores and memory on the same nodes.
            return next((job for of in self._by_size.values() for jobs in of.values() for job in jobs), None)
        # The largest jobs show how few will do. Take the smallest that can stand in for the last of them.
        for size in reversed(sizes):
            lacking -= size * (whole := min(len(by_size[size]), (lacking - 1) // max(size, 1)))
            if whole < len(by_size[size]):
                break
        jobs = by_size[next((size for size in sizes if size >= lacking), sizes[-1])]
        beside = (job for last in chosen[-1:] for node in last.placement for job in self._by_node[node])
        return next((job for job in beside if job in jobs), next(reversed(jobs)))

    def _peers(self, job: Demand) -> dict[Demand, None]:
        return self._by_size[job.shape.kind][job.size]
