"""Training on JSON from Kafka against training on Parquet, and what its checkpoints cost."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from benchmarks import homes
from starloom.client import Client
from starloom.spec.work import Progress
from tests.support import kafka
from tests.support.streams import reach, stop

#: The mock keeps 5 MB of a partition, which is about 7,000 of these records.
RECORDS, PARTITIONS, ROUNDS = homes.TRAIN_ROWS, 384, 3


@contextmanager
def _backlog() -> Iterator[tuple[kafka.Cluster, str]]:
    with kafka.cluster() as cluster:
        topic, table = cluster.topic(PARTITIONS), homes.rows(RECORDS)
        for start in range(0, RECORDS, 65_536):
            cluster.send(topic, homes.as_json(table.slice(start, 65_536)), range(PARTITIONS))
        yield cluster, topic


def _drain(client: Client, spec: dict) -> tuple[Progress, Progress, float]:
    """Its progress after the first steps and near the end, and the seconds between the two."""
    job = client.train_stream(spec)
    first = homes.progress_when(client, job.id, lambda now: now.phase == "streaming" and now.done > 0, 0.05)
    last = first
    while (now := homes.progress_when(client, job.id, bool)).done < RECORDS:
        last = now
        time.sleep(0.25)
    if reach(client, job.id, RECORDS).samples != RECORDS:
        raise SystemExit("The stream did not train on every record.")
    stop(client, job.id)
    return first, last, _between(first, last)


def measure_speed() -> dict[str, float]:
    rates: dict[str, list[float]] = {"stream": [], "batch": []}
    with _backlog() as (cluster, topic), homes.fresh_home(**cluster.environment) as (client, _):
        for number in range(ROUNDS):
            batch = homes.finished(
                client, client.train(homes.spec(f"batch-{number}", homes.data() / "train"))
            )
            rates["batch"].append(batch.result.samples_per_second)
            first, last, seconds = _drain(client, homes.spec(f"stream-{number}", stream={"topic": topic}))
            rates["stream"].append((last.done - first.done) / seconds)
        for side, title in {"stream": "JSON from Kafka", "batch": "Parquet"}.items():
            each = " ".join(f"{rate:,.0f}" for rate in rates[side])
            auc = homes.auc_of(client, f"{side}-0")
            print(f"{title}: {median(rates[side]):,.0f} samples/s, AUC {auc:.4f}  ({each})")
    return {"stream_vs_batch": median(rates["stream"]) / median(rates["batch"])}


def measure_stall() -> dict[str, float]:
    with _backlog() as (cluster, topic), homes.fresh_home(**cluster.environment) as (client, folder):
        training = {"parent": homes.train_parent(client, folder, 10_000_000)}
        first, last, seconds = _drain(
            client, homes.spec("deltas", stream={"topic": topic}, training=training)
        )
        stalled = last.seconds["checkpoints"] - first.seconds.get("checkpoints", 0)
        print(
            f"10M rows, {last.checkpoints - first.checkpoints} deltas in {seconds:.1f} s: stalled for "
            f"{stalled:.3f} s, and ran at {(last.done - first.done) / seconds:,.0f} samples/s."
        )
        job = client.train_stream(
            homes.spec("none", stream={"topic": topic, "delta_every": "1h"}, training=training)
        )
        first = homes.progress_when(
            client, job.id, lambda now: now.phase == "streaming" and now.done > 0, 0.05
        )
        last = homes.progress_when(client, job.id, lambda now: now.done > 0.9 * RECORDS)
        print(f"Without deltas: {(last.done - first.done) / _between(first, last):,.0f} samples/s.")
    return {"checkpoint_stall_share": stalled / seconds}


def _between(first: Progress, last: Progress) -> float:
    """By the worker's own clock: its rows over its rate are the time since it began."""
    return last.done / last.samples_per_second - first.done / first.samples_per_second
