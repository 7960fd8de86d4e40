"""How long one plan takes for 1,000 nodes and 10,000 queued jobs."""

import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

from starloom.cluster.planner import plan
from starloom.cluster.simulator import nodes_of
from starloom.cluster.state import Amounts, Cluster, Demand, Shape
from starloom.cluster.trace import TraceJob

NODES, QUEUED, SPACES = 1000, 10_000, 20


def states(sizes: Sequence[int]) -> Iterator[tuple[str, Cluster]]:
    """Jobs' sizes are drawn from `sizes`, and their cores and memory from 12 shapes."""
    draw = random.Random(0)
    capacity = Amounts(gpus=8, millicores=128_000, memory=2**40, slots=110)
    nodes = [node._replace(capacity=capacity) for node in nodes_of(NODES)]
    quotas = {(f"space-{i}", "gpu"): 8 * NODES // SPACES for i in range(SPACES)}

    def queue(first: int, priority: str) -> list[Demand]:
        jobs = []
        for id_ in range(first, first + QUEUED):
            need = Amounts(1, draw.choice([2, 4, 8, 16]) * 1000, draw.choice([16, 32, 64]) * 2**30, slots=1)
            size, space = draw.choice(sizes), f"space-{draw.randrange(SPACES)}"
            jobs.append(Demand(id_, space, Shape("gpu", need), size, size, priority, since=0))
        return jobs

    def filled(priority: str) -> list[Demand]:
        starts = plan(Cluster(nodes, jobs := queue(1, priority), quotas)).starts
        return [replace(job, placement=starts[job.id]) for job in jobs if job.id in starts]

    later = queue(QUEUED + 1, "auto")
    yield "empty", Cluster(nodes, later, quotas)
    yield "full, and all overdue", Cluster(nodes, filled("auto") + later, quotas, now=86_400)
    yield "all lent, and all wanted back", Cluster(nodes, filled("low") + later, quotas)


def measure(jobs: Sequence[TraceJob]) -> dict[str, float]:
    worst = 0.0
    print(f"{'one plan':32} {'seconds':>8} {'starts':>7} {'evictions':>10}")
    for name, cluster in states([job.gpus for job in jobs]):
        seconds = []
        for _ in range(5):
            began = time.perf_counter()
            decided = plan(cluster)
            seconds.append(time.perf_counter() - began)
        print(f"{name:32} {median(seconds):8.3f} {len(decided.starts):7,} {len(decided.evictions):10,}")
        worst = max(worst, median(seconds))
    return {"plan_seconds": worst}
