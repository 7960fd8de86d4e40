"""A home of its own for one benchmark, and what its parts share."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import to_json

from benchmarks import criteo
from starloom.client import Client, local_server
from starloom.home import cache
from starloom.spec.api import JobView
from starloom.spec.work import Evaluate, Progress

TRAIN_ROWS, VALIDATION_ROWS = 2**21, 2**16


@contextmanager
def fresh_home(**environment: str) -> Iterator[tuple[Client, Path]]:
    others = {
        name: value for name, value in os.environ.items() if not name.startswith(("STARLOOM_", "KAFKA_"))
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, others | environment | {"STARLOOM_HOME": f"{folder}/home"}, clear=True),
    ):
        try:
            yield Client(), Path(folder)
        finally:
            local_server.stop()


def data() -> Path:
    return criteo.generate(cache() / "benchmarks", TRAIN_ROWS, VALIDATION_ROWS)


def rows(count: int) -> pa.Table:
    return pq.read_table(data() / "train").slice(0, count)


def spec(name: str, train: Path | None = None, **sections: object) -> dict:
    """Every setting of the model and its training is the default."""
    features = {"categorical": criteo.IDS, "numeric": criteo.NUMBERS}
    return {
        "name": name,
        "data": {"train": train and str(train), "label": "label"},
        "features": features,
    } | sections


def save(table: pa.Table, folder: Path) -> Path:
    folder.mkdir(parents=True)
    pq.write_table(table, folder / "part.parquet", row_group_size=criteo.FILE_ROWS)
    (folder / "_SUCCESS").touch()
    return folder


def finished(client: Client, job: JobView) -> JobView:
    if (job := client.wait(job.id)).failure:
        raise SystemExit(job.why_ended)
    return job


def auc_of(client: Client, model: str) -> float:
    work = Evaluate(model=model, samples=client.pin([str(data() / "validation")]))
    return finished(client, client.start(work)).result.metrics["auc"]


def progress_when(
    client: Client, job_id: int, holds: Callable[[Progress], bool], pause: float = 0.25
) -> Progress:
    while not ((job := client.job(job_id)).progress and holds(job.progress)):
        if not job.is_active:
            raise SystemExit(job.why_ended)
        time.sleep(pause)
    return job.progress


def train_parent(client: Client, folder: Path, table_rows: int) -> str:
    """A version with at least this many rows, because each id of its samples is new."""
    samples = -(-table_rows // len(criteo.IDS))
    table, ids = rows(samples), criteo.hexadecimal(np.arange(samples))
    table = pa.table({name: ids if name in criteo.IDS else table[name] for name in table.column_names})
    return finished(client, client.train(spec("parent", save(table, folder / "parent")))).model


def as_json(table: pa.Table) -> list[bytes]:
    return [to_json(row) for batch in table.to_batches(8192) for row in batch.to_pylist()]
