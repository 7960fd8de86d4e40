"""Running Starloom's real workers for a benchmark."""

import io
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import fashion
from starloom.spec.access import Access, Credentials
from starloom.spec.job import Spec
from starloom.spec.supervised import SupervisedSpec
from starloom.spec.work import Assignment, Result, training_of
from starloom.storage.pinning import pin
from starloom.storage.stores import Stores
from starloom.worker.launcher import run_here


def assign(spec: Spec | SupervisedSpec, folder: str = "", access: Access | None = None) -> Assignment:
    places = {"samples": spec.data.train, "validation": spec.data.validation}
    snapshots = {
        name: pin(locations, Stores(access or Access()).at) for name, locations in places.items() if locations
    }
    work = training_of(spec, "samples", "validation" if spec.data.validation else None)
    code = fashion.code() if isinstance(spec, SupervisedSpec) else {}
    return Assignment(
        job=0,
        attempt=1,
        work=work,
        spec=spec,
        resources=spec.resources,
        snapshots=snapshots,
        folder=folder,
        code=code,
    )


def train(spec: Spec | SupervisedSpec, access: Access | None = None) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        outcome = run_here(
            assign(spec, f"{scratch}/store", access),
            Credentials(user=access or Access()),
            Path(scratch),
            io.StringIO(),
        )
    if outcome.result is None:
        raise SystemExit(f"Training failed: {outcome.failure}")
    return outcome.result


def peak_bytes(spec: Spec | SupervisedSpec) -> int:
    """The most memory that the worker ever held, as the kernel counts it, its last checkpoint included."""
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train, spec)
        while not wait([training], timeout=0.02).done:
            for worker in psutil.Process().children(recursive=True):
                with suppress(OSError):
                    if found := re.search(
                        r"VmHWM:\s*(\d+) kB", Path(f"/proc/{worker.pid}/status").read_text()
                    ):
                        peak = max(peak, 1024 * int(found[1]))
        training.result()
    return peak
