"""Supervised training: `python -m benchmarks.supervised`. The parts with links need root."""

from benchmarks import allreduces, large_batch, one_worker, parts, slow_link

PARTS = {
    "fit": one_worker.measure_speed,
    "recompute": one_worker.measure_memory,
    "link": slow_link.measure,
    "allreduce": allreduces.measure,
    "batch": large_batch.measure,
}


if __name__ == "__main__":
    parts.run(__doc__, PARTS)
