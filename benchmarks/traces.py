"""Real traces through the planner, beside queues that are served in order."""

import csv
import heapq
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from starloom.cluster.simulator import nodes_of, simulate
from starloom.cluster.trace import TraceJob

LOAD = 0.85


def read_spaces(folder: Path) -> list[TraceJob]:
    """Each file is a space."""
    return [
        TraceJob(
            job=row["job_id"],
            space=path.stem,
            submit_s=row["submission_time"],
            duration_s=row["duration"],
            gpus=row["num_gpu"],
        )
        for path in sorted(folder.glob("*.csv"))
        for row in csv.DictReader(path.read_text().splitlines())
    ]


def fifo_waits(jobs: Sequence[TraceJob], gpus: int) -> list[float]:
    """Any free GPU will do, wherever it is."""
    waits, endings, now = [], [], 0.0
    for job in sorted(jobs, key=lambda job: job.submit_s):
        now = max(now, job.submit_s)
        while gpus < job.gpus:
            end, freed = heapq.heappop(endings)
            now, gpus = max(now, end), gpus + freed
        gpus -= job.gpus
        heapq.heappush(endings, (now + job.duration_s, job.gpus))
        waits.append(now - job.submit_s)
    return waits


def measure(folder: Path) -> dict[str, float]:
    jobs = read_spaces(folder)
    demand = Counter()
    for job in jobs:
        demand[job.space] += job.gpus * job.duration_s
    span = max(job.submit_s for job in jobs) - min(job.submit_s for job in jobs)
    # In whole nodes, as fixed quotas would be bought.
    quotas = {space: 8 * math.ceil(seconds / span / LOAD / 8) for space, seconds in demand.items()}
    nodes = nodes_of((gpus := sum(quotas.values())) // 8)
    static = fmean(
        wait
        for space, quota in quotas.items()
        for wait in fifo_waits([j for j in jobs if j.space == space], quota)
    )
    pooled = fmean(fifo_waits(jobs, gpus))
    ours = simulate(jobs, nodes, quotas).summary()
    return ours | {
        "static_fifo_wait_s": static,
        "pooled_fifo_wait_s": pooled,
        "wait_vs_static_fifo": ours["mean_wait_s"] / static,
        "wait_vs_pooled_fifo": ours["mean_wait_s"] / pooled,
    }
