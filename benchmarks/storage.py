"""Staging against plain download loops, training from S3 against a folder, and every format against Parquet.

Its servers come from the testbed, so it needs root.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import criteo, formats, ours, staging
from starloom.home import cache
from starloom.spec.access import Access, HdfsAccess
from starloom.spec.job import Spec
from tests.support.places import Place
from tests.support.s3 import S3Server
from tests.testbed.__main__ import main as testbed
from tests.testbed.hdfs import NAMESERVICE, Hdfs
from tests.testbed.minio import Minio
from tests.testbed.network import is_private

#: How many files, and of how many bytes.
SETS = {"small": (2000, 64 * 2**10), "large": (4, 128 * 2**20)}
TRAIN_ROWS, FEW_ROWS = 2**21, 4096
PARTS = ("staging", "remote", "formats")


def in_turn(sides: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each side's median, with every side run once a round."""
    runs: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, run in sides.items():
            runs[name].append(run())
            print(f"{name}: {runs[name][-1]:,.2f}", file=sys.stderr)
    return {name: median(results) for name, results in runs.items()}


def time_fetch(fetch: staging.Fetch, folder: str, access: Access, size: int) -> float:
    with tempfile.TemporaryDirectory() as target:
        began = time.perf_counter()
        fetch(folder, access, Path(target))
        seconds = time.perf_counter() - began
        arrived = sum(path.stat().st_size for path in Path(target).rglob("*") if path.is_file())
    if not size <= arrived <= size + 64:
        raise SystemExit(f"{arrived:,} bytes of {folder} arrived, and it has {size:,}.")
    return seconds


def compare_staging(store: str, place: Place, rounds: int) -> dict[str, float]:
    ratios = {}
    for name, (count, size) in SETS.items():
        with ThreadPoolExecutor(16) as pool:
            list(
                pool.map(
                    partial(place.put, content=random.randbytes(size)), (f"{name}/{n}" for n in range(count))
                )
            )
        sides = {
            side: partial(time_fetch, fetch, f"{place.root}/{name}", place.access, count * size)
            for side, fetch in {"Starloom": staging.starloom, **staging.LOOPS[store]}.items()
        }
        in_turn(sides, 1)  # warms up the server
        seconds = in_turn(sides, rounds)
        print(
            f"{store}, {count:,} files of {size >> 10:,} KiB: "
            + ", ".join(f"{n} {s:.2f} s" for n, s in seconds.items())
        )
        mine = seconds.pop("Starloom")
        ratios[f"{store}_{name}_vs_serial"] = min(seconds.values()) / mine
    return ratios


def job_seconds(spec: Spec, access: Access | None = None) -> tuple[float, int, float]:
    """All of a job but its last checkpoint, with its rows and its loss."""
    began = time.perf_counter()
    result = ours.train(spec, access)
    return (
        time.perf_counter() - began - result.seconds["checkpoints"],
        result.samples,
        result.metrics["train_loss"],
    )


def compare_training(
    sides: Mapping[str, tuple[Spec, Access | None]], few: Spec, rounds: int
) -> dict[str, float]:
    """Samples a second, counting every pass over the files, but not what a job of one step takes too."""
    start_up, losses = median(job_seconds(few)[0] for _ in range(3)), {}

    def run(name: str) -> float:
        seconds, rows, losses[name] = job_seconds(*sides[name])
        if rows != TRAIN_ROWS:
            raise SystemExit(f"{name} gave {rows:,} rows.")
        return rows / (seconds - start_up)

    speeds = in_turn({name: partial(run, name) for name in sides}, rounds)
    print(f"{'':16}{'samples/s':>10}{'loss':>8}")
    for name, speed in speeds.items():
        print(f"{name:16}{speed:10,.0f}{losses[name]:8.4f}")
    return speeds


def compare_remote(place: Place, parquet: Path, few: Spec, rounds: int) -> dict[str, float]:
    for path in parquet.iterdir():
        place.put(f"train/{path.name}", path.read_bytes())
    remote = formats.spec_of(f"{place.root}/train"), place.access
    ours.train(*remote)  # fills the cache
    speeds = compare_training(
        {"local": (formats.spec_of(str(parquet)), None), "S3, cached": remote}, few, rounds
    )
    return {"remote_vs_local": speeds["S3, cached"] / speeds["local"]}


def compare_formats(names: list[str], parquet: Path, few: Path, rounds: int) -> dict[str, float]:
    for name in names:
        ours.train(formats.spec_of(str(formats.convert(few, name)), name))  # Numba compiles a reader once
    sides = {name: (formats.spec_of(str(formats.convert(parquet, name)), name), None) for name in names}
    speeds = compare_training(sides, formats.spec_of(str(few)), rounds)
    fastest = speeds.pop("parquet")
    return {"slowest_format_vs_parquet": min(speeds.values()) / fastest}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rounds", type=int, default=3, help="each side runs once a round; medians are compared"
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--formats", nargs="+", choices=formats.NAMES[1:], default=formats.NAMES[1:])
    arguments = parser.parse_args()
    if not is_private():
        sys.exit(testbed(["run", sys.executable, "-m", "benchmarks.storage", *sys.argv[1:]]))
    parquet, few = (
        criteo.generate(cache() / "benchmarks", rows, 0) / "train" for rows in (TRAIN_ROWS, FEW_ROWS)
    )
    ratios, rounds = {}, arguments.rounds
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["STARLOOM_HOME"] = f"{scratch}/home"
        with Minio(Path(scratch, "minio")) as minio:
            s3 = S3Server(minio.endpoint)
            bucket = Place(s3.make_bucket("benchmark"), s3.access)
            if "staging" in arguments.only:
                ratios |= compare_staging("s3", bucket, rounds)
                with Hdfs(Path(scratch, "hdfs")) as hdfs:
                    access = Access(hdfs=HdfsAccess(namenodes={NAMESERVICE: hdfs.namenodes}, user=hdfs.user))
                    ratios |= compare_staging(
                        "hdfs", Place(f"hdfs://{NAMESERVICE}/benchmark", access), rounds
                    )
                ratios["staging_vs_serial"] = min(
                    ratios[f"{store}_small_vs_serial"] for store in staging.LOOPS
                )
            if "remote" in arguments.only:
                ratios |= compare_remote(bucket, parquet, formats.spec_of(str(few)), rounds)
        if "formats" in arguments.only:
            ratios |= compare_formats(["parquet", *arguments.formats], parquet, few, rounds)
    print(json.dumps({name: round(ratio, 3) for name, ratio in ratios.items()}))


if __name__ == "__main__":
    main()
