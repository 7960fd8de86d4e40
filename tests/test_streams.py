"""Training on Kafka, with real workers under the real server."""

import base64
import json
import socket
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from starloom.errors import ConflictError, NotFoundError, SpecError, UnavailableError
from starloom.spec.access import Access, Credentials, KafkaAccess
from starloom.spec.api import DagOwner, JobRequest
from starloom.spec.loading import load_spec
from starloom.spec.work import Stage, TrainStream
from starloom.storage.kafka import Kafka
from tests.support.formats import as_example
from tests.support.kafka import as_arrow
from tests.support.processes import eventually, launcher_of, starloom, starloom_json
from tests.support.samples import clicks, spec_for, write_spec
from tests.support.streams import counting_spec, counts, numbered, reach, running, stop, stream_spec

pytestmark = pytest.mark.usefixtures("kafka")


@pytest.fixture(autouse=True)
def no_job_is_left(client):
    yield
    for job in client.jobs(active=True):
        stop(client, job.id)


def test_a_model_is_learnt_live_and_its_offsets_reach_the_group(client, kafka):
    topic = kafka.topic()
    kafka.send(topic, clicks(12_000).to_pylist())
    job = client.train_stream(
        stream_spec("live", topic, {"live_rows": 2000, "group": topic}), {"auc": ">= 0.75"}
    )
    version = reach(client, job.id, 12_000)
    assert (version.served, version.samples, version.offsets) == (True, 12_000, {0: 4000, 1: 4000, 2: 4000})
    assert 0.8 < version.metrics["auc"] < 0.95
    eventually(lambda: kafka.committed(topic, topic) == version.offsets)
    eventually(lambda: running(client, job.id).progress.lag == 0)

    # Labels that are turned over fail the gate, and what was published stays served.
    kafka.send(topic, [row | {"click": 1 - row["click"]} for row in clicks(1500, seed=1).to_pylist()])
    refused = reach(client, job.id, 13_500)
    assert (refused.published, client.version("live").model) == (None, version.model)
    assert "not publishing: auc is" in client.job(job.id).reason
    assert client.version("live").metrics["auc"] >= 0.75


def test_rows_are_scored_before_they_are_trained_on(client, kafka):
    """Each id comes once, so only a score taken afterwards could know its label."""
    topic = kafka.topic()
    kafka.send(topic, numbered(0, 4000))
    sections = {
        "features": {"categorical": ["row"]},
        "model": {"dropout": 0.1},
        "training": {"learning_rate": 1.0},
    }
    job = client.train_stream(stream_spec("honest", topic, {"live_rows": 4000}, **sections))
    assert 0.45 < reach(client, job.id, 4000).metrics["auc"] < 0.55


@pytest.mark.parametrize("kind", ["json", "tf_example", "arrow"])
def test_each_format_is_trained_once_through_a_kill_and_bad_messages_are_set_aside(
    client, home, kafka, tmp_path, kind
):
    def encoded(rows):
        if kind == "arrow":  # more rows than a step has
            return [as_arrow(pa.Table.from_pylist(rows[at : at + 150])) for at in range(0, len(rows), 150)]
        return list(map(as_example, rows)) if kind == "tf_example" else rows

    topic, dead = kafka.topic(), kafka.topic(1)
    place = f"kafka://{dead}" if kind == "json" else str(tmp_path)
    spec = counting_spec(kind, topic, {"format": kind, "dead_letter": place}, resources={"workers": 2})
    bad = [b"\xff{nonsense", b"", *encoded([{"row": 10**6, "click": 7}])]
    first, second = encoded(numbered(0, 3000)), encoded(numbered(3000, 9000))
    kafka.send(topic, [*first[:5], *bad, *first[5:]])
    job = client.train_stream(spec)
    reach(client, job.id, len(first) + 3)
    kafka.send(topic, second)
    launcher_of(home, job.id, 1).children()[0].kill()
    reach(client, job.id, len(first) + 3 + len(second))
    assert counts(client, kind, 9000) == [1] * 9000
    eventually(lambda: running(client, job.id).progress.dropped == {"max_bad": 3})

    if kind == "json":
        letters = [
            {k.removeprefix("starloom."): v.decode() for k, v in m.headers()} | {"value": m.value() or b""}
            for m in kafka.messages(dead)
        ]
    else:
        lines = (json.loads(line) for path in tmp_path.iterdir() for line in path.read_text().splitlines())
        letters = [line | {"value": base64.b64decode(line["value"] or "")} for line in lines]
    reasons = {letter["value"]: letter["reason"] for letter in letters}
    assert (len(reasons), reasons[b""], {letter["topic"] for letter in letters}) == (
        3,
        "this message is empty.",
        {topic},
    )
    assert reasons[bad[0]].startswith("this")
    assert any('label "click" is 7' in reason for reason in reasons.values())


def test_too_many_bad_messages_stop_the_job_and_are_kept(client, kafka):
    topic = kafka.topic(1)
    kafka.send(topic, [*numbered(0, 10), *[{"row": 1}] * 5], [0])
    job = client.wait(client.train_stream(counting_spec("sloppy", topic, {"max_bad": 2})).id)
    assert (job.state, len(job.attempts)) == ("failed", 1)
    assert 'partition 0, offset 12: label "click" is missing' in job.failure.message
    [letters] = Path(job.failure.message.rpartition(" are in ")[2].removesuffix(".")).iterdir()
    assert [json.loads(line)["offset"] for line in letters.read_text().splitlines()] == [10, 11, 12]


def test_a_bad_message_too_large_for_the_dead_letter_topic_is_cut_to_fit(client, kafka):
    topic, dead = kafka.topic(1), kafka.topic(1)
    kafka.send(topic, [b"x" * 999_950, *numbered(0, 1)], [0])
    reach(
        client, client.train_stream(counting_spec("bulky", topic, {"dead_letter": f"kafka://{dead}"})).id, 2
    )
    [letter] = kafka.messages(dead)
    assert (len(letter.value()), dict(letter.headers())["starloom.size"]) == (900_000, b"999950")


def test_records_that_retention_removed_are_counted_and_skipped_only_on_request(client, kafka):
    topic = kafka.topic(1)
    kafka.send(topic, numbered(0, 100), [0])
    job = client.train_stream(counting_spec("slow", topic))
    reach(client, job.id, 100)
    stop(client, job.id)
    kafka.send(topic, numbered(100, 140), [0])
    kafka.send(topic, numbered(140, 200), [0])
    kafka.forget(topic, 0, 140)

    failed = client.wait(client.train_stream(counting_spec("slow", topic)).id)
    assert "40 records are gone" in failed.failure.message
    job = client.train_stream(counting_spec("slow", topic, {"if_gone": "skip"}))
    reach(client, job.id, 200)
    assert counts(client, "slow", 200) == [1] * 100 + [0] * 40 + [1] * 60
    eventually(lambda: running(client, job.id).progress.dropped == {"if_gone": 40})


def test_idle_partitions_new_ones_and_a_trickle_work_with_more_workers_than_partitions(client, kafka):
    topic = kafka.topic(1)
    job = client.train_stream(counting_spec("growing", topic, {"start": "latest"}, resources={"workers": 3}))
    eventually(lambda: (progress := running(client, job.id).progress) and progress.phase == "streaming")
    kafka.grow(topic, 5)
    for number, partition in enumerate([4, 1, 0, 4]):
        kafka.send(topic, numbered(number, number + 1), [partition])
        reach(client, job.id, number + 1)
    assert counts(client, "growing", 4) == [1] * 4


def test_a_changed_spec_rolls_the_job_from_its_checkpoint_and_versions_are_cut_and_compacted(client, kafka):
    topic, owner = kafka.topic(), DagOwner(airflow="http://a", dag_id="d", task_id="t")

    def keep_alive(key, owner=owner, **sections):
        sections |= {"checkpoints": {"compact_after": 3, "keep_versions": 2}}
        work = TrainStream(
            spec=load_spec(counting_spec("rolled", topic, {"version_every": "300ms"}, **sections)).spec
        )
        return client.submit(JobRequest(key=key, work=work, owner=owner, access=Access(kafka=kafka.access)))

    first = keep_alive("a")
    assert keep_alive("b").id == first.id
    with pytest.raises(ConflictError, match=f"Job {first.id}, of d.t, already runs this stream"):
        keep_alive("c", owner.model_copy(update={"dag_id": "other"}))
    with pytest.raises(SpecError, match=r"model\.hidden: this differs"):
        keep_alive("d", model={"hidden": [3]})
    for start in range(0, 600, 60):
        kafka.send(topic, numbered(start, start + 60))
        reach(client, first.id, start + 60)
    eventually(lambda: any(job.kind == "compact" and job.state == "succeeded" for job in client.jobs()))

    second = keep_alive("e", training={"learning_rate": 0.01})
    kafka.send(topic, numbered(600, 900))
    version = reach(client, second.id, 900)
    assert (second.replaces, client.job(first.id).state, version.spec.training.learning_rate) == (
        first.id,
        "cancelled",
        0.01,
    )
    assert counts(client, "rolled", 900) == [1] * 900
    kept = [bool(each.checkpoint) for each in client.versions("rolled")]
    assert (kept[:2], kept[-1]) == ([True, True], False)
    with pytest.raises(ConflictError, match="rolled@1 has expired"):
        keep_alive("f", training={"parent": "rolled@1"})
    running(client, second.id)


def test_a_range_of_offsets_is_copied_to_parquet_that_trains(client, kafka, tmp_path):
    topic, rows = kafka.topic(2), clicks(600).to_pylist()
    kafka.send(topic, [*rows[:10], b"[]", b"{", *rows[10:]], [0, 1])
    spec = write_spec(
        tmp_path, None, stream={"topic": topic}, features={"categorical": ["row"], "numeric": ["price"]}
    )
    staged = starloom_json(
        "data", "stage", spec, tmp_path / "out", "--offsets", "0:3-101", "--offsets", "1:0-4"
    )
    copied = pq.read_table(staged["output"])["row"].to_pylist()
    assert copied == [*range(6, 200, 2), 1, 3, 5, 7]
    assert (staged["samples"], staged["dropped"], staged["offsets"]) == (
        101,
        {"max_bad": 1},
        {"0": 101, "1": 4},
    )

    loaded = load_spec(spec).spec
    whole = client.wait(client.start(Stage(spec=loaded, destination=str(tmp_path / "all"))).id)
    assert (
        client.wait(
            client.train(spec_for(whole.result.output, features={"categorical": ["row"]})).id
        ).result.samples
        == 600
    )
    assert (
        "ends at 301, before 302" in starloom("data", "stage", spec, tmp_path, "--offsets", "0:0-302").stderr
    )


def test_a_stream_without_a_cluster_or_with_wrong_settings_is_refused_by_name(client, monkeypatch):
    monkeypatch.delenv("KAFKA_BOOTSTRAP_SERVERS")
    with pytest.raises(SpecError, match="No Kafka cluster is named"):
        client.train_stream(counting_spec("nowhere", "t"))
    with pytest.raises(NotFoundError):
        client.version("nowhere")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        settings = {"bootstrap.servers": f"127.0.0.1:{silent.getsockname()[1]}"}
        with pytest.raises(SpecError, match=r"security\.protocol"):
            Kafka(KafkaAccess.of(settings | {"security.protocol": "carrier-pigeon"}), "g").partitions("t")
        with (
            closing(Kafka(KafkaAccess.of(settings), "g", patience=0)) as hasty,
            pytest.raises(UnavailableError, match='does not answer about "t"'),
        ):
            hasty.partitions("t")


def test_only_how_to_log_in_is_taken_from_a_connection_and_its_secrets_are_known():
    access = KafkaAccess.of(
        {"sasl.password": "hunter22", "enable.auto.commit": True, "ssl.ca.location": "/ca"}
    )
    assert access.reveal() == {"sasl.password": "hunter22", "ssl.ca.location": "/ca"}
    assert list(Credentials(user=Access(kafka=access)).secrets()) == ["hunter22"]
    assert "hunter22" not in Access(kafka=access).model_dump_json()
