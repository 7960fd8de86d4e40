"""Replaying a trace of jobs through the planner."""

import heapq
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from starloom.cluster.planner import plan, refusal
from starloom.cluster.state import Amounts, Cluster, Demand, Node, Placement, Shape
from starloom.cluster.trace import TraceJob
from starloom.errors import SpecError

GPU = Shape("gpu", Amounts(gpus=1))
#: While jobs wait, the planner runs at least this often, since waiting long enough changes a plan.
_TICK_SECONDS = 300.0


class Stint(NamedTuple):
    """One attempt."""

    job: TraceJob
    placement: Placement
    start: float
    end: float
    is_evicted: bool


class Moment(NamedTuple):
    """How things stand from this time until the next one's."""

    time: float
    busy_gpus: int
    waiting_jobs: int


@dataclass
class Replay:
    gpus: int
    stints: list[Stint] = field(default_factory=list)
    moments: list[Moment] = field(default_factory=list)

    def waits(self) -> dict[TraceJob, float]:
        """Each job's time not running. What an eviction costs counts as such."""
        return {s.job: s.end - s.job.submit_s - s.job.duration_s for s in self.stints if not s.is_evicted}

    def spans(self) -> Iterator[tuple[Moment, float]]:
        return (
            (one, after.time - one.time) for one, after in zip(self.moments, self.moments[1:], strict=False)
        )

    def use(self, *, while_waiting: bool = False) -> float | None:
        """The share of GPUs in use, over the whole replay or while any job waits."""
        spans = [(m.busy_gpus, seconds) for m, seconds in self.spans() if m.waiting_jobs or not while_waiting]
        total = sum(seconds for _, seconds in spans)
        return sum(busy * seconds for busy, seconds in spans) / (total * self.gpus) if total else None

    def summary(self) -> dict[str, float | None]:
        waits = sorted(self.waits().values())
        return {
            "jobs": len(waits),
            "gpus": self.gpus,
            "evictions": len(self.stints) - len(waits),
            "mean_wait_s": sum(waits) / len(waits),
            "p99_wait_s": waits[math.ceil(0.99 * len(waits)) - 1],
            "max_wait_s": waits[-1],
            "use": self.use(),
            "busy_while_waiting": self.use(while_waiting=True),
        }


def nodes_of(count: int, gpus: int = 8, per_switch: int = 16) -> list[Node]:
    return [
        Node(str(i), Amounts(gpus=gpus), frozenset([GPU.kind]), f"switch-{i // per_switch}")
        for i in range(count)
    ]


def share_out(gpus: int, weights: Mapping[str, float]) -> dict[str, int]:
    """Whole quotas in proportion to the weights, by the largest remainder."""
    exact = {space: gpus * weight / sum(weights.values()) for space, weight in weights.items()}
    lucky = sorted(exact, key=lambda space: -(exact[space] % 1))[: gpus - sum(map(int, exact.values()))]
    return {space: int(share) + (space in lucky) for space, share in exact.items()}


def simulate(
    trace: Sequence[TraceJob], nodes: Sequence[Node], quotas: Mapping[str, int], eviction_cost: float = 60.0
) -> Replay:
    """An evicted job leaves at once, and needs `eviction_cost` seconds more."""
    cluster = Cluster(nodes, quotas={(space, GPU.kind): quota for space, quota in quotas.items()})
    jobs = dict(enumerate(sorted(trace, key=lambda job: job.submit_s), start=1))
    arrivals = deque(
        Demand(id_, job.space, GPU, job.gpus, job.gpus, job.priority, job.submit_s)
        for id_, job in jobs.items()
    )
    for demand in {(d.space, d.size, d.priority): d for d in arrivals}.values():
        if why := refusal(cluster, demand):
            raise SpecError(f'Job "{jobs[demand.id].job}" can never start. {why}')
    replay = Replay(sum(node.capacity.gpus for node in nodes))
    left = {id_: job.duration_s for id_, job in jobs.items()}
    active: dict[int, Demand] = {}
    endings: list[tuple[float, int, int, Demand]] = []
    now, busy, waiting = 0.0, 0, 0

    def leave(job: Demand, *, is_evicted: bool) -> None:
        nonlocal busy
        busy -= job.size
        replay.stints.append(Stint(jobs[job.id], job.placement, job.since, now, is_evicted))
        del active[job.id]

    while arrivals or active:
        now = min(
            arrivals[0].since if arrivals else math.inf,
            endings[0][0] if endings else math.inf,
            now + _TICK_SECONDS if waiting else math.inf,
        )
        while endings and endings[0][0] <= now:
            if active.get((job := heapq.heappop(endings)[-1]).id) is job:
                leave(job, is_evicted=False)
        while arrivals and arrivals[0].since <= now:
            job = arrivals.popleft()
            active[job.id] = job
            waiting += 1
        while waiting:
            decided = plan(cluster := replace(cluster, jobs=list(active.values()), now=now))
            cluster = replace(cluster, promised=decided.promised)
            for id_, placement in decided.starts.items():
                waited = active[id_].waited + now - active[id_].since
                active[id_] = job = replace(active[id_], placement=placement, since=now, waited=waited)
                heapq.heappush(endings, (now + left[id_], id_, len(replay.stints), job))
                busy += job.size
            for job in [active[id_] for id_ in decided.evictions]:
                leave(job, is_evicted=True)
                left[job.id] += eviction_cost - (now - job.since)
                active[job.id] = replace(job, placement={}, since=now)
            waiting += len(decided.evictions) - len(decided.starts)
            if not decided.evictions:
                break
        replay.moments.append(Moment(now, busy, waiting))
    return replay
