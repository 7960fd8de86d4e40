"""Feed training against TFRA and TorchRec: `python -m benchmarks.feed`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import criteo, environments, ours
from starloom.cluster.environment import job_settings, process_settings
from starloom.feed.optimizers import DENSE_FIRST_SQUARES, RowOptimizer
from starloom.home import cache
from starloom.spec.job import Spec
from starloom.spec.loading import load_spec

TRAIN_ROWS, VALIDATION_ROWS, TABLE_ROWS = 2**22, 2**18, 20_000_000

ONE, TWO, GLOO = "Starloom, 1 worker", "Starloom, 2 workers", "Starloom, 2 workers over Gloo"
TFRA, TORCHREC, DENSE = "TFRA, from Parquet", "TorchRec, from memory", "Starloom's dense step alone"

#: Samples a second, and validation AUC.
Run = tuple[float, float | None]


def spec_of(data: Path, **resources: object) -> Spec:
    """Every setting of the model and its training is the default."""
    places = {name: str(data / name) for name in ("train", "validation") if (data / name).exists()}
    features = {"categorical": criteo.IDS, "numeric": criteo.NUMBERS}
    return load_spec(
        {"name": "criteo", "data": places | {"label": "label"}, "features": features, "resources": resources}
    ).spec


def run_ours(spec: Spec) -> Run:
    result = ours.train(spec)
    return result.samples_per_second or 0, result.metrics["auc"]


def run_dense_alone(spec: Spec) -> Run:
    command = [sys.executable, "-m", "benchmarks.dense_alone", spec.model_dump_json()]
    return float(last_line(command, os.environ | process_settings() | job_settings(spec.resources))), None


def run_peer(python: Path, peer: str, data: Path) -> Run:
    spec = spec_of(data)
    optimizer = RowOptimizer.of(spec)
    settings = {
        "data": str(data),
        "ids": criteo.IDS,
        "numbers": criteo.NUMBERS,
        "batch": spec.training.batch_size,
        "dim": spec.model.embedding_dim,
        "hidden": spec.model.hidden,
        "rate": optimizer.rate,
        "row_squares": optimizer.first_squares,
        "dense_squares": DENSE_FIRST_SQUARES,
    }
    # Peers get the allocator settings that our workers use, and no handicap on BLAS.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    environment |= {n: v for n, v in process_settings().items() if n.startswith("MALLOC_")}
    command = [python, Path(__file__).parent / "peers" / f"run_{peer}.py", json.dumps(settings)]
    figures = json.loads(last_line(command, environment | {"TF_USE_LEGACY_KERAS": "1"}))
    return figures["samples_per_second"], figures["auc"]


def last_line(command: list, environment: dict[str, str]) -> str:
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout.splitlines()[-1]


def bytes_per_row(data: Path) -> tuple[float, int]:
    """Peak memory when every id is new, less that of the same job with few ids. And a row's payload."""
    samples, peaks = -(-TABLE_ROWS // len(criteo.IDS)), []
    rest = pq.read_table(data / "train", columns=[*criteo.NUMBERS, "label"]).slice(0, samples)
    for distinct in (samples, 10):
        ids = criteo.hexadecimal(np.arange(samples) % distinct)
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, "train")).mkdir()
            table = pa.table(
                dict.fromkeys(criteo.IDS, ids) | {name: rest[name] for name in rest.column_names}
            )
            pq.write_table(table, folder / "part.parquet", row_group_size=criteo.FILE_ROWS)
            peaks.append(ours.peak_bytes(spec := spec_of(Path(scratch))))
    vectors = 1 + len(RowOptimizer.of(spec).first_state)
    return (peaks[0] - peaks[1]) / (samples * len(criteo.IDS)), 8 + 4 * vectors * spec.model.embedding_dim


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rounds", type=int, default=3, help="each side runs once a round; medians are compared"
    )
    rounds = parser.parse_args().rounds
    data = criteo.generate(cache() / "benchmarks", TRAIN_ROWS, VALIDATION_ROWS)
    sides = {
        ONE: partial(run_ours, spec_of(data)),
        TFRA: partial(run_peer, environments.python_of("tfra"), "tfra", data),
        TWO: partial(run_ours, spec_of(data, workers=2)),
        TORCHREC: partial(run_peer, environments.python_of("torchrec"), "torchrec", data),
        GLOO: partial(run_ours, spec_of(data, workers=2, shared_memory=False)),
        DENSE: partial(run_dense_alone, spec_of(data)),
    }
    runs: dict[str, list[Run]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, run in sides.items():
            runs[name].append(run())
            print(f"{name}: {runs[name][-1][0]:,.0f}", file=sys.stderr)
    speed = {name: median(rate for rate, _ in results) for name, results in runs.items()}
    used, payload = bytes_per_row(data)

    print(f"{'':32}{'samples/s':>10}{'AUC':>8}  each round")
    for name, results in sorted(runs.items(), key=lambda pair: -speed[pair[0]]):
        auc = f"{results[0][1]:.4f}" if results[0][1] else ""
        print(f"{name:32}{speed[name]:10,.0f}{auc:>8}  {'  '.join(f'{rate:,.0f}' for rate, _ in results)}")
    print(f"Peak memory at {TABLE_ROWS:,} rows: {used:.1f} bytes a row, of which {payload} are payload.")
    ratios = {
        "vs_tfra": speed[ONE] / speed[TFRA],
        "vs_torchrec": speed[ONE] / speed[TORCHREC],
        "two_workers_vs_one": speed[TWO] / speed[ONE],
        "two_workers_over_gloo_vs_one": speed[GLOO] / speed[ONE],
        "share_of_dense_step": speed[ONE] / speed[DENSE],
        "bytes_per_row_vs_payload": used / payload,
    }
    print(
        json.dumps(
            {name: round(ratio, 3) for name, ratio in ratios.items()}
            | {"samples_per_second": {n: round(s) for n, s in speed.items()}}
        )
    )


if __name__ == "__main__":
    main()
