"""How soon a small job runs and ends in new pods and in warm ones, on a real node."""

import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from starloom.client import Client
from starloom.cluster.trace import TraceJob
from tests.live import helm_release
from tests.support.processes import eventually
from tests.support.samples import clicks, spec_for, write_parts

ROUNDS = 5


def time_job(client: Client, spec: dict[str, object]) -> tuple[float, float]:
    """From submitting until the server says that its workers are at work, and until it has succeeded."""
    began, job_id = time.perf_counter(), client.train(spec).id
    eventually(lambda: client.job(job_id).state not in ("queued", "starting"), pause=0.05)
    running = time.perf_counter() - began
    assert client.wait(job_id).state == "succeeded"
    return running, time.perf_counter() - began


def measure(_: Sequence[TraceJob]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch, helm_release.installed(Path(scratch)) as release:
        os.environ.update(release.s3.environment)
        release.apply(warm_pods=2)
        client, samples = (
            release.add_space("news"),
            write_parts(release.home / "examples/small", clicks(1000)),
        )
        # A job that names its memory is given new pods.
        sides = {"new pods": {"memory": "1Gi"}, "warm pods": {}}
        specs = {name: spec_for(samples, resources={"workers": 2} | more) for name, more in sides.items()}
        time_job(client, specs["warm pods"])
        found = {name: [] for name in sides}
        for _ in range(ROUNDS):
            for name, spec in specs.items():
                release.await_warm("news", 2)
                found[name].append(time_job(client, spec))
    print(f"{'seconds until':14} {'running':>8} {'done':>8}")
    for name, times in found.items():
        print(f"{name:14}", *(f"{median(each):8.2f}" for each in zip(*times, strict=True)))
    return {
        f"{name.split()[0]}_pod_start_s": median(running for running, _ in times)
        for name, times in found.items()
    }
