"""A stream under fire, while records keep coming."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import certifi
import pytest

from starloom.errors import StarloomError
from starloom.spec.access import KafkaAccess
from starloom.storage.kafka import Kafka
from tests.support import kafka as clusters
from tests.support.kafka_gate import guarded
from tests.support.processes import await_checkpoints, eventually, is_gone, launcher_of, server_of
from tests.support.streams import counting_spec, counts, numbered, reach, running, stop


def test_a_stream_that_is_killed_20_times_and_resized_trains_each_record_once(client, home, kafka):
    topic, chance, enough, sent = kafka.topic(7), random.Random(0), threading.Event(), [0]

    def produce():
        while not enough.wait(0.03):
            kafka.send(topic, numbered(sent[0], sent[0] + 21), range(7))
            sent[0] += 21

    def start(workers):
        sections = {"resources": {"workers": workers, "restarts": 20}, "checkpoints": {"compact_after": 15}}
        return client.train_stream(counting_spec("hunted", topic, {"version_every": "5s"}, **sections)).id

    with ThreadPoolExecutor(1) as pool:
        producing = pool.submit(produce)
        try:
            for workers in (1, 2, 3, 1, 3):
                job = start(workers)
                for attempt in range(1, 5):
                    launcher = launcher_of(home, job, attempt)
                    if chance.random() < 0.8:
                        await_checkpoints(client, job, attempt)
                    ranks = eventually(lambda: len(found := launcher.children()) == workers and found)  # noqa: B023
                    time.sleep(chance.uniform(0, 0.5))
                    if attempt == 3 and workers == 3:
                        server_of(home).kill()
                    chance.choice([launcher, *ranks]).send_signal(signal.SIGKILL)
                    eventually(lambda: all(map(is_gone, ranks)) and running(client, job))  # noqa: B023
                launcher_of(home, job, 5)
        finally:
            enough.set()
        producing.result()
    job = start(2)
    reach(client, job, sent[0])
    stop(client, job)

    causes = [
        a.failure.cause
        for each in client.jobs(limit=1000)
        if each.kind == "train_stream"
        for a in each.attempts
    ]
    assert (causes.count("crash"), sent[0] > 10_000) == (20, True)
    assert counts(client, "hunted", sent[0]) == [1] * sent[0]


def test_a_stream_rides_out_a_cluster_that_is_down_and_says_so(client, monkeypatch):
    with clusters.mock() as kafka:
        monkeypatch.setenv("KAFKA_BOOTSTRAP_SERVERS", kafka.settings["bootstrap.servers"])
        kafka.send(topic := kafka.topic(), numbered(0, 300))
        job = client.train_stream(counting_spec("patient", topic)).id
        reach(client, job, 300)
        with kafka.down():
            assert "Kafka does not answer" in eventually(lambda: running(client, job).progress.trouble)
        kafka.send(topic, numbered(300, 600))
        reach(client, job, 600)
        eventually(lambda: running(client, job).progress.trouble is None)
        assert (len(stop(client, job).attempts), counts(client, "patient", 600)) == (1, [1] * 600)


def test_a_stream_logs_in_over_tls_and_says_when_it_cannot(client, monkeypatch, tmp_path):
    with clusters.mock() as kafka:
        kafka.send(topic := kafka.topic(), numbered(0, 300))
        with guarded(kafka, tmp_path) as settings:
            for name, value in settings.items():
                monkeypatch.setenv("KAFKA_" + name.upper().replace(".", "_"), value)
            job = client.train_stream(counting_spec("guarded", topic)).id
            reach(client, job, 300)
            stop(client, job)

            monkeypatch.setenv("KAFKA_SASL_PASSWORD", "not-the-password")
            refused = client.wait(client.train_stream(counting_spec("guarded", topic)).id)
            assert (len(refused.attempts), "SASL authentication error" in refused.failure.message) == (
                1,
                True,
            )

            untrusting = KafkaAccess.of(settings | {"ssl.ca.location": certifi.where()})
            with (
                closing(Kafka(untrusting, "g", patience=0)) as wary,
                pytest.raises(StarloomError, match="certificate verify failed"),
            ):
                wary.partitions(topic)
