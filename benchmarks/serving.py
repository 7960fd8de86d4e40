"""`starloom serve`: its speed against plain Keras, and how soon it knows of a new record."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np

from benchmarks import criteo, homes, load
from starloom.cluster.environment import job_settings, process_settings
from starloom.spec.resources import Resources
from starloom.spec.work import Export
from tests.support import kafka
from tests.support.processes import eventually, free_port
from tests.support.streams import reach

CANDIDATES, CLIENTS, SECONDS = 100, (1, 2, 3, 4, 8, 16), 10
RECORDS_A_SECOND, REQUESTS_A_SECOND, PROBES_A_SECOND, PROBING_SECONDS = 10_000, 100, 10, 90


@contextmanager
def _listening(command: list, environment: dict[str, str]) -> Iterator[int]:
    port = free_port()
    with subprocess.Popen(
        [sys.executable, *map(str, [*command, port])], env=os.environ | environment, stdout=sys.stderr
    ) as process:
        try:
            eventually(
                lambda: process.poll() or socket.create_connection(("127.0.0.1", port)).close() or True,
                ignoring=OSError,
            )
            yield port
        finally:
            process.terminate()


def _ours(model: str):
    return _listening(["-m", "starloom", "serve", model, "--port"], {"STARLOOM_SERVE_TOKEN": load.TOKEN})


def _bodies() -> list[bytes]:
    """Half of the ids and numbers describe the context, and the rest each candidate."""
    shared, rows = (
        {*criteo.IDS[:13], *criteo.NUMBERS[:6]},
        homes.rows(200 * CANDIDATES).drop_columns("label").to_pylist(),
    )
    return [
        json.dumps(
            {
                "context": {name: rows[start][name] for name in shared},
                "candidates": [
                    {n: v for n, v in row.items() if n not in shared}
                    for row in rows[start : start + CANDIDATES]
                ],
            }
        ).encode()
        for start in range(0, len(rows), CANDIDATES)
    ]


async def _scores(port: int, bodies: list[bytes]) -> np.ndarray:
    connection = await load.Connection().open(port)
    scores = np.array([json.loads(await connection.post(body))["score"] for body in bodies])
    connection.close()
    return scores


def _profiles(ports: list[int], bodies: list[bytes]) -> list[list[tuple[float, float]]]:
    """Each side's rate and p99 at each load. They take turns of a second, and so meet the same noise."""
    turns = defaultdict(list)
    for _, clients, port in product(range(SECONDS), CLIENTS, ports):
        turns[port, clients].append(asyncio.run(load.saturate(port, bodies, clients, 1)))

    def summary(port: int, clients: int) -> tuple[float, float]:
        waits, seconds = zip(*turns[port, clients], strict=True)
        return sum(map(len, waits)) / sum(seconds), float(np.quantile(np.concatenate(waits), 0.99))

    return [[summary(port, clients) for clients in CLIENTS] for port in ports]


def measure_speed() -> dict[str, float]:
    with homes.fresh_home() as (client, folder):
        samples, bodies = homes.save(homes.rows(524_288), folder / "samples"), _bodies()
        model = homes.finished(client, client.train(homes.spec("ctr", samples))).model
        export = homes.finished(
            client, client.start(Export(model=model, destination=str(folder), layout="portable"))
        )
        peer = [
            Path(__file__).parent / "peers/serve_keras.py",
            client.version(model).spec.model_dump_json(),
            export.result.output,
            samples,
        ]
        settings = process_settings() | job_settings(Resources(threads=1)) | {"TF_NUM_INTEROP_THREADS": "-1"}
        with _ours(model) as our_port, _listening(peer, settings) as their_port:
            our_scores, their_scores = (asyncio.run(_scores(port, bodies)) for port in (our_port, their_port))
            ours, theirs = _profiles([our_port, their_port], bodies)
    print(f"{'clients':8}{'Starloom/s':>12}{'p99 ms':>8}{'Keras/s':>12}{'p99 ms':>8}")
    for clients, *sides in zip(CLIENTS, ours, theirs, strict=True):
        print(f"{clients:<8}" + "".join(f"{rate:12,.0f}{1000 * p99:8.1f}" for rate, p99 in sides))
    print(f"The scores differ by at most {np.abs(our_scores - their_scores).max():.1e}.")
    # The worst over the peer's loads, of our best rate with no worse a p99 against its own.
    ratios = (max((rate for rate, p99 in ours if p99 <= limit), default=0) / its for its, limit in theirs)
    return {"serve_vs_baseline": min(ratios)}


async def _paced(per_second: float, seconds: float):
    began = time.perf_counter()
    for number in range(int(per_second * seconds)):
        await asyncio.sleep(began + number / per_second - time.perf_counter())
        yield number


async def _probe(cluster: kafka.Cluster, topic: str, port: int, records: list[bytes]) -> list[float]:
    """A probe is a record with an id never seen. It has arrived when that stops scoring as unknown."""
    sent, delays, column = {}, [], criteo.IDS[0]
    bodies, coming, partitions = cycle(_bodies()), cycle(records), cycle(range(64))

    async def produce() -> None:
        async for _ in _paced(100, PROBING_SECONDS + 5):
            for record in islice(coming, RECORDS_A_SECOND // 100):
                cluster.producer.produce(topic, record, partition=next(partitions))
            cluster.producer.poll(0)

    async def request() -> None:
        connection = await load.Connection().open(port)
        async for _ in _paced(REQUESTS_A_SECOND, PROBING_SECONDS + 5):
            await connection.post(next(bodies))

    async def plant() -> None:
        async for number in _paced(PROBES_A_SECOND, PROBING_SECONDS):
            sent[probe := f"probe-{number}"] = time.perf_counter()
            cluster.producer.produce(
                topic, json.dumps({column: probe, "label": 1}), partition=next(partitions)
            )

    async def watch() -> None:
        connection = await load.Connection().open(port)
        async for _ in _paced(40, 10 * PROBING_SECONDS):
            asked = list(sent)
            body = json.dumps({"candidates": [{column: id_} for id_ in ["unknown", *asked]]})
            unknown, *scores = json.loads(await connection.post(body.encode()))["score"]
            delays.extend(
                time.perf_counter() - sent.pop(id_)
                for id_, score in zip(asked, scores, strict=True)
                if abs(score - unknown) > 1e-7
            )
            if len(delays) == PROBES_A_SECOND * PROBING_SECONDS:
                return
        raise SystemExit(f"{len(sent)} records never changed a score.")

    await asyncio.gather(produce(), request(), plant(), watch())
    return delays


def measure_freshness() -> dict[str, float]:
    with kafka.cluster() as cluster, homes.fresh_home(**cluster.environment) as (client, folder):
        topic, records = cluster.topic(64), homes.as_json(homes.rows(RECORDS_A_SECOND * PROBING_SECONDS))
        training = {"parent": homes.train_parent(client, folder, 1_000_000)}
        job = client.train_stream(homes.spec("live", stream={"topic": topic}, training=training))
        cluster.send(topic, records[:20_000], range(64))
        reach(client, job.id, 20_000)
        with _ours("live") as port:
            asyncio.run(load.saturate(port, _bodies(), 1, 1))
            delays = asyncio.run(_probe(cluster, topic, port, records))
    p50, p99, worst = np.quantile(delays, [0.5, 0.99, 1])
    print(
        f"Freshness under {RECORDS_A_SECOND:,} records and {REQUESTS_A_SECOND} requests a second: "
        f"median {p50:.2f} s, p99 {p99:.2f} s, worst {worst:.2f} s of {len(delays)}."
    )
    return {"freshness_p99_s": float(p99)}
