"""A Kafka cluster for tests: the mock, or the real one that STARLOOM_TEST_KAFKA names."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import closing, contextmanager
from pathlib import Path

import pyarrow as pa
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic

from starloom.spec.access import KafkaAccess
from starloom.storage.kafka import Kafka


class Cluster:
    def __init__(self, servers):
        self.settings = {"bootstrap.servers": servers}
        self.access = KafkaAccess.of(self.settings)
        self.environment = {"KAFKA_BOOTSTRAP_SERVERS": servers}
        self.producer = Producer(self.settings | {"enable.idempotence": True, "log_level": 0})

    def topic(self, partitions=3):
        self._create(name := f"starloom-test-{uuid.uuid4().hex[:10]}", partitions)
        return name

    def send(self, topic, values, partitions=(0, 1, 2), keys=None):
        """Dealt to the partitions in turn. Mappings are sent as JSON."""
        for number, value in enumerate(values):
            content = json.dumps(value) if isinstance(value, dict) else value
            key = keys[number] if keys else None
            self.producer.produce(topic, content, key, partitions[number % len(partitions)])
        assert self.producer.flush(60) == 0

    def messages(self, topic):
        """All that it holds now."""
        with closing(Kafka(self.access, "test", 20)) as kafka:
            starts, ends, found = kafka.earliest(topic), kafka.latest(topic), []
        consumer = Consumer(self.settings | {"group.id": "test", "enable.auto.commit": False})
        consumer.assign([TopicPartition(topic, partition, start) for partition, start in starts.items()])
        while len(found) < sum(ends.values()) - sum(starts.values()):
            found += consumer.consume(1000, 0.05)
        consumer.close()
        return found

    def committed(self, group, topic):
        with closing(Kafka(self.access, group, 20)) as kafka:
            return kafka.committed(topic)


class RealCluster(Cluster):
    def __init__(self, servers):
        super().__init__(servers)
        self._admin = AdminClient(self.settings)

    def grow(self, topic, partitions):
        self._admin.create_partitions([NewPartitions(topic, partitions)])[topic].result()
        self.producer.list_topics(topic)

    def forget(self, topic, partition, before):
        for done in self._admin.delete_records([TopicPartition(topic, partition, before)]).values():
            done.result()

    def _create(self, topic, partitions):
        self._admin.create_topics([NewTopic(topic, partitions)])[topic].result()
        time.sleep(1)  # until each partition has a leader


class MockCluster(Cluster):
    """It keeps about 5 MB of each partition."""

    def __init__(self, process):
        self.process = process
        super().__init__(process.stdout.readline().strip())

    def grow(self, topic, partitions):
        """The mock cannot add partitions, so the topic is made anew. It must still be empty."""
        self._call(["topic_delete", topic], ["topic_create", topic, partitions, 1])
        self.producer.list_topics(topic)

    def forget(self, topic, partition, before):
        self._call(["partition_delete_records", topic, partition, before])

    def advertise(self, port):
        self._call(["broker_set_host_port", 1, "127.0.0.1", port], checked=False)

    @contextmanager
    def down(self):
        self._call(["broker_set_down", 1])
        try:
            yield
        finally:
            self._call(["broker_set_up", 1])

    def _create(self, topic, partitions):
        self._call(["topic_create", topic, partitions, 1])

    def _call(self, *calls, checked=True):
        print(*map(json.dumps, calls), sep="\n", file=self.process.stdin, flush=True)
        codes = [int(self.process.stdout.readline()) for _ in calls]
        assert not (checked and any(codes))


@contextmanager
def mock():
    command = [sys.executable, "-P", Path(__file__).with_name("kafka_mock.py")]
    with (
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as process,
        (mocked := MockCluster(process)).producer,
    ):
        yield mocked


@contextmanager
def cluster():
    if servers := os.environ.get("STARLOOM_TEST_KAFKA"):
        yield RealCluster(servers)
    else:
        with mock() as mocked:
            yield mocked


def as_arrow(table):
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()
