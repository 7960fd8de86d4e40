"""Real traces through the planner, beside queues that are served in order."""

import csv
import heapq
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, quantiles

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


def measure(jobs: Sequence[TraceJob]) -> dict[str, float]:
    demand = Counter()
    for job in jobs:
        demand[job.space] += job.gpus * job.duration_s
    span = max(job.submit_s for job in jobs) - min(job.submit_s for job in jobs)
    # In whole nodes, as fixed quotas would be bought.
    quotas = {space: 8 * math.ceil(seconds / span / LOAD / 8) for space, seconds in demand.items()}
    gpus = sum(quotas.values())
    replay = simulate(jobs, nodes_of(gpus // 8), quotas)
    waits = {
        "Starloom": list(replay.waits().values()),
        "fixed quotas, in order": [
            wait
            for space in quotas
            for wait in fifo_waits([j for j in jobs if j.space == space], quotas[space])
        ],
        "one queue, in order": fifo_waits(jobs, gpus),
    }
    summary = replay.summary()
    print(f"{len(jobs):,} jobs on {gpus:,} GPUs, with quotas {quotas} and {summary['evictions']:,} evictions")
    print(f"{'hours not running':24} {'mean':>7} {'p99':>7} {'most':>7}")
    for name, seconds in waits.items():
        figures = fmean(seconds), quantiles(seconds, n=100)[-1], max(seconds)
        print(f"{name:24}", *(f"{figure / 3600:7.2f}" for figure in figures))
    ours, static, pooled = map(fmean, waits.values())
    return {
        "wait_vs_static_fifo": ours / static,
        "wait_vs_pooled_fifo": ours / pooled,
        "busy_while_waiting": summary["busy_while_waiting"],
    }
