"""The three online flows under the real scheduler."""

import json
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import yaml

from tests.live.airflow_up import Run, Up
from tests.support.engine import assert_same_state, run_workers
from tests.support.processes import eventually
from tests.support.samples import clicks, spec_for, write_parts
from tests.support.streams import reach, stream_spec

SECTIONS = {
    "training": {"optimizer": "adam"},
    "embeddings": {"min_count": 2, "max_idle_steps": 40},
    "checkpoints": {"compact_after": 8},
}
START = datetime.fromisoformat("2026-03-01T00:00+08:00")
SECRET = "kafka-password-7c1f"


@pytest.fixture(scope="module")
def topics(kafka):
    return {name: kafka.topic() for name in ("clicks", "requests", "scores")}


@pytest.fixture(scope="module")
def dags(tmp_path_factory, topics):
    folder = tmp_path_factory.mktemp("dags")
    shutil.copy(Path(__file__).with_name("online_dags.py"), folder)
    settings = {
        "spec": spec_for(None, **SECTIONS),
        "topics": {name: topics[name] for name in ("requests", "scores")},
    }
    (folder / "settings.json").write_text(json.dumps(settings))
    (folder / "stream.yaml").write_text(
        yaml.safe_dump(stream_spec("live", topics["clicks"], {"live_rows": 2000}))
    )
    return folder


@pytest.fixture(scope="module")
def up(home, dags, kafka):
    connection = {
        "conn_type": "kafka",
        "extra": kafka.settings | {"sasl.password": SECRET, "group.id": "other"},
    }
    up = Up(home, dags, {"AIRFLOW_CONN_EVENTS": json.dumps(connection), "KAFKA_BOOTSTRAP_SERVERS": ""})
    yield up
    up.stop()


def write_hours(folder, hours):
    places = [folder / f"{START + timedelta(hours=hour):%d-%H}" for hour in hours]
    for hour, place in zip(hours, places, strict=True):
        write_parts(place, clicks(640, seed=hour, users=2000))
        (place / "_SUCCESS").touch()
    return list(map(str, places))


def in_order(places, scratch):
    checkpoint = None
    for place in places:
        checkpoint = run_workers(spec_for(place, **SECTIONS), scratch, base=checkpoint).checkpoint
    return checkpoint


def runs_of(up, dag):
    return up.call("GET", f"/dags/{dag}/dagRuns", params={"limit": 100, "order_by": "logical_date"})[
        "dag_runs"
    ]


def ended(up, dag, count, seconds=150):
    def states():
        found = runs_of(up, dag)
        return len(found) == count and all(run["state"] in ("success", "failed") for run in found) and found

    runs = eventually(states, seconds, pause=2)
    assert [Run(up, dag, run["dag_run_id"]).log("train") for run in runs if run["state"] == "failed"] == []
    return [Run(up, dag, run["dag_run_id"]) for run in runs]


def backfill(up, dag, hours, **options):
    dates = {"from_date": START.isoformat(), "to_date": (START + timedelta(hours=hours - 1)).isoformat()}
    eventually(lambda: up.http.get(f"/dags/{dag}").is_success)
    up.call("POST", "/backfills", json={"dag_id": dag, **dates, **options})
    up.unpause(dag)


def test_a_backfill_beside_the_live_schedule_ends_as_if_trained_in_order(up, client, dags, tmp_path):
    places = write_hours(dags / "backfilled", range(32))
    backfill(up, "backfilled", 30, max_active_runs=10)
    runs = ended(up, "backfilled", 32, 400)
    found = runs_of(up, "backfilled")
    assert [run["run_type"] for run in found] == ["backfill"] * 30 + ["scheduled"] * 2
    assert found[30]["start_date"] < found[15]["end_date"]
    assert found[9]["start_date"] < found[0]["end_date"]
    assert [run.task("train")["try_number"] for run in runs] == [1] * 4 + [2] + [1] * 27
    assert "It waits for" in runs[30].log("train")

    assert [link.model for link in client.lineages.links("backfilled")] == [
        *(f"backfilled@{32 - n}" for n in range(32)),
        None,
    ]
    eventually(lambda: not client.jobs(active=True))
    served = client.release_of("backfilled").checkpoint
    assert served.layers[0].stands_for
    assert_same_state(in_order(places, tmp_path), served)


def test_a_reversed_backfill_that_fills_its_places_with_later_runs_still_ends(up, client, dags, tmp_path):
    places = write_hours(dags / "crowded", range(4))
    backfill(up, "crowded", 4, max_active_runs=2, run_backwards=True)
    runs = ended(up, "crowded", 4)
    assert [run.task("train")["state"] for run in runs] == ["success", "success", "skipped", "skipped"]
    assert "goes on without this task" in runs[3].log("train")
    eventually(lambda: not client.jobs(active=True))
    assert_same_state(in_order(places, tmp_path), client.release_of("crowded").checkpoint)


def test_the_hour_that_comes_twice_is_trained_once_and_a_missing_one_is_skipped_on_request(up, client, dags):
    write_hours(dags / "autumn", [0, 1, 3])
    up.unpause("autumn")
    runs = ended(up, "autumn", 5)
    assert [run.task("train")["state"] for run in runs] == [
        "success",
        "skipped",
        "success",
        "skipped",
        "success",
    ]
    assert [client.snapshot(v.train).files[0].url.split("/")[-2] for v in client.versions("autumn")] == [
        "01-03",
        "01-01",
        "01-00",
    ]
    events = up.call("GET", "/assets/events", params={"source_dag_id": "autumn"})["asset_events"]
    assert sorted(event["extra"]["model"] for event in events) == ["autumn@1", "autumn@2", "autumn@3"]


def test_the_example_runs(up, client):
    up.unpause("feed_batch_online")
    ended(up, "feed_batch_online", 4)
    version = client.version("demo-ctr-hourly")
    assert (version.model, version.metrics["auc"] > version.metrics["served/auc"]) == (
        "demo-ctr-hourly@4",
        True,
    )
    assert up.call("GET", "/importErrors")["import_errors"] == []


def test_dags_keep_streams_alive_roll_them_report_on_them_and_stop_them(
    up, client, home, dags, kafka, topics
):
    def job_of(kind, after=0):
        return eventually(
            lambda: [job for job in client.jobs(active=True) if job.kind == kind and job.id > after]
        )[0]

    kafka.send(topics["clicks"], clicks(9000).to_pylist())
    up.unpause("training")
    first = job_of("train_stream")
    assert reach(client, first.id, 9000).served
    up.unpause("predicting")
    kafka.send(topics["requests"], [{"context": {"user": "u1"}, "candidates": [{"item": 1}, {"item": 2}]}])
    [answer] = eventually(lambda: kafka.messages(topics["scores"]))
    assert len(json.loads(answer.value())["score"]) == 2

    with up.frozen("api-server", "scheduler"):
        eventually(lambda: f"gave no answer about job {first.id}" in (home / "server.log").read_text())
        kafka.send(topics["clicks"], clicks(300, seed=1).to_pylist())
        reach(client, first.id, 9300)

    spec = dags / "stream.yaml"
    spec.write_text(spec.read_text().replace("live_rows: 2000", "live_rows: 1000"))
    second = job_of("train_stream", first.id)
    kafka.send(
        topics["clicks"], [row | {"click": 1 - row["click"]} for row in clicks(700, seed=2).to_pylist()]
    )
    last = reach(client, second.id, 10_000)
    assert (second.replaces, last.samples, last.published) == (first.id, 700, None)

    def failures():
        failed = (
            Run(up, "training", run["dag_run_id"])
            for run in runs_of(up, "training")
            if run["state"] == "failed"
        )
        return "".join(run.log("train") for run in failed)

    eventually(lambda: "Nothing is published: auc is" in failures(), pause=2)
    for dag in ("training", "predicting"):
        up.call("PATCH", f"/dags/{dag}", json={"is_paused": True})
    eventually(lambda: not client.jobs(active=True))
    ended_job = client.job(second.id)
    assert (ended_job.failure.message, [a.failure.cause for a in ended_job.attempts]) == (
        "Its DAG is paused.",
        ["stopped"],
    )
    assert [path for path in home.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []
