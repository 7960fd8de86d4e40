"""From submitting a job to its first step, with and without the warm pool."""

import time
from statistics import median

from benchmarks import homes

ROUNDS = 5


def _seconds(*, warm: bool) -> list[float]:
    found = []
    with homes.fresh_home(STARLOOM_WARM_POOL=str(warm)) as (client, folder):
        spec = homes.spec(
            "short", homes.save(homes.rows(65_536), folder / "samples"), training={"epochs": 100}
        )
        for _ in range(1 + ROUNDS):
            began = time.perf_counter()
            job = client.train(spec)
            homes.progress_when(client, job.id, lambda now: now.done > 0, pause=0.02)
            found.append(time.perf_counter() - began)
            client.cancel(job.id)
            client.wait(job.id)
    return found[1:]  # the first starts the server, and fills Numba's cache


def measure() -> dict[str, float]:
    warm, cold = _seconds(warm=True), _seconds(warm=False)
    for name, seconds in {"warm": warm, "cold": cold}.items():
        print(f"To first step, {name}: {median(seconds):.2f} s  ({' '.join(f'{s:.2f}' for s in seconds)})")
    return {"warm_start_vs_cold": median(cold) / median(warm)}
