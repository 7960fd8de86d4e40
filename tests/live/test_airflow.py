"""DAGs under the real scheduler and triggerer of `starloom up`, with checkpoints in MinIO."""

import io
import json
import shutil
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from starloom.cli.local_airflow import LocalAirflow
from starloom.cli.processes import stop_trees
from starloom.client import local_server
from starloom.spec.resources import Resources
from starloom.storage.checkpoints import Checkpoint
from starloom.storage.stores import Stores
from tests.live.airflow_up import Run, Up
from tests.support import own_models
from tests.support.processes import eventually, is_gone, launcher_of, server_of
from tests.support.samples import clicks, write_parts
from tests.testbed import programs
from tests.testbed.server import KEY_ID, SECRET


@pytest.fixture(scope="module")
def dags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dags")
    shutil.copy(Path(__file__).with_name("scenario_dags.py"), folder)
    write_parts(folder / "clicks", clicks(500))
    own_models.save(folder)
    return folder


@pytest.fixture(scope="module")
def up(home, client, dags, s3_server):
    client.set_store(s3_server.make_bucket("checkpoints"), s3_server.access)
    extra = {"endpoint_url": s3_server.endpoint, "region_name": "us-east-1"}
    environment = {
        "AIRFLOW_CONN_MINIO": json.dumps(
            {"conn_type": "aws", "login": KEY_ID, "password": SECRET, "extra": extra}
        ),
        "AIRFLOW__TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": "15",
        # Airflow's own default, under which a short job can end before its task's exit is reported.
        "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "5",
    }
    up = Up(home, dags, environment)
    yield up
    if up.process.poll() is None:
        up.stop()


@pytest.fixture
def go(dags):
    """Jobs of the DAGs "held", "retried" and "hurried" wait until this file is there."""
    (dags / "go").unlink(missing_ok=True)
    yield dags / "go"
    (dags / "go").touch()


def held_job(run, client, number=0):
    eventually(lambda: len(run.jobs(client)) > number and run.task("train")["state"] == "deferred")
    job = run.jobs(client)[number]
    eventually(lambda: any("waiting for" in line for line in client.log(job.id).lines))
    return job


def assert_stops_within_a_minute(client, job, reason):
    ended = eventually(lambda: not (now := client.job(job.id)).is_active and now, 60)
    assert (ended.state, ended.model) == ("cancelled", None)
    assert reason in ended.failure.message


@pytest.mark.parametrize(("dag", "transport"), [("ratings", "shared memory"), ("ratings_gloo", "Gloo")])
def test_real_ratings_are_trained_checkpointed_to_minio_and_published(
    up, client, s3_server, dags, public_data, dag, transport
):
    run = up.trigger(dag, "first")
    assert run.wait() == "success"

    version, [job] = client.version(dag), run.jobs(client)
    assert (version.model, version.served, version.samples) == (f"{dag}@1", True, 90_000)
    assert version.metrics["auc"] >= 0.76
    assert run.jobs(client, "evaluate")[0].result.metrics["auc"] == pytest.approx(version.metrics["auc"])
    assert version.checkpoint.startswith("s3://checkpoints/")
    stored = Checkpoint(Stores(s3_server.access), job.result.checkpoint)
    for part in stored.manifest.parts:
        assert (dags / f"exported/{dag}/1" / part.name).read_bytes() == stored.read(part)

    assert f"2 Horovod workers, exchanging through {transport}" in run.log("train")
    assert "Epoch 1: auc 0.7" in run.log("train")
    [event] = up.call("GET", "/assets/events", params={"source_dag_id": dag})["asset_events"]
    assert (event["uri"], event["extra"]["model"]) == (f"starloom://models/{dag}", version.model)


def test_a_backfill_makes_one_version_a_day_from_that_days_files(up, client, s3_server, home):
    store, days = Stores(s3_server.access).at(s3_server.make_bucket("samples")), {}
    for day in (1, 2, 3):
        days[day] = [f"s3://samples/dt=2026-03-0{day}/part-{part}.parquet" for part in range(2)]
        for url in days[day]:
            pq.write_table(clicks(100 * day), content := io.BytesIO())
            store.write(url, io.BytesIO(content.getvalue()))
    up.unpause("daily")
    dates = {"from_date": "2026-03-01T00:00:00+08:00", "to_date": "2026-03-03T00:00:00+08:00"}
    up.call("POST", "/backfills", json={"dag_id": "daily", "run_backwards": True, **dates})
    runs = up.call("GET", "/dags/daily/dagRuns")["dag_runs"]
    assert [Run(up, "daily", run["dag_run_id"]).wait() for run in runs] == ["success"] * 3

    versions = sorted(client.versions("daily"), key=lambda version: version.data_end)
    assert [[file.url for file in client.snapshot(v.train).files] for v in versions] == list(days.values())
    assert [(v.samples, bool(v.published), v.served) for v in versions] == [
        (200, True, False),
        (400, True, False),
        (600, True, True),
    ]
    assert [path for path in home.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []


def test_a_failed_gate_and_bad_input_publish_nothing_and_are_not_retried(up, client):
    strict, unlabelled = up.trigger("strict", "first"), up.trigger("unlabelled", "first")
    assert (strict.wait(), unlabelled.wait()) == ("failed", "failed")

    assert "does not pass its gate: auc is" in strict.log("publish")
    assert client.version("strict@1").published is None
    assert up.call("GET", "/assets/events", params={"source_dag_id": "strict"})["asset_events"] == []
    assert "has no column" in unlabelled.log("train")
    assert (unlabelled.task("train")["try_number"], len(unlabelled.jobs(client)[0].attempts)) == (1, 1)
    assert client.versions("unlabelled") == []


def test_a_retry_reattaches_and_clearing_the_finished_task_trains_again(up, client, go):
    run = up.trigger("retried", "first")
    job = held_job(run, client)
    assert run.task("train")["try_number"] == 2
    eventually(lambda: "waiting for" in run.log("train", 2))
    go.touch()
    assert run.wait() == "success"
    assert [(j.id, j.model, len(j.attempts)) for j in run.jobs(client)] == [(job.id, "retried@1", 1)]

    run.clear("train")
    assert run.wait() == "success"
    assert [j.model for j in run.jobs(client)] == ["retried@1", "retried@2"]


def test_clearing_and_marking_failed_stop_the_job_even_without_on_kill(up, client, go):
    run = up.trigger("held", "stopped")
    first = held_job(run, client)
    run.clear("train")
    assert_stops_within_a_minute(client, first, "cleared")

    second = held_job(run, client, 1)
    with up.frozen("triggerer"):
        run.mark_failed("train")
        assert_stops_within_a_minute(client, second, "marked failed")


def test_a_timeout_stops_the_job_and_fails_the_task(up, client, go):
    run = up.trigger("hurried", "first")
    assert run.wait() == "failed"
    assert_stops_within_a_minute(client, run.jobs(client)[0], "ran out of time")
    assert "ran out of time" in run.log("train")


def test_a_hand_over_an_airflow_outage_and_a_server_crash_stop_nothing(up, client, home, go):
    run = up.trigger("held", "survivor")
    job = held_job(run, client)
    first = eventually(lambda: run.task("train")["triggerer_job"])["id"]

    airflow = LocalAirflow(home / "airflow", up.login["airflow"])
    airflow.environment["AIRFLOW__TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD"] = "15"
    with up.frozen("triggerer"):
        second = airflow.start("triggerer", "--skip-serve-logs")
        eventually(lambda: (run.task("train")["triggerer_job"] or {"id": first})["id"] != first)
    try:
        with up.frozen("api-server", "scheduler"):
            eventually(lambda: f"gave no answer about job {job.id}" in (home / "server.log").read_text())
            server_of(home).kill()
    finally:
        stop_trees([second])

    assert client.job(job.id).is_active
    go.touch()
    assert run.wait() == "success"
    assert [(j.id, j.state, len(j.attempts)) for j in run.jobs(client)] == [(job.id, "succeeded", 1)]
    assert run.task("train")["try_number"] == 1


def test_the_example_dag_runs_when_triggered_by_hand(up, client):
    assert up.trigger("feed_batch_offline", "by-hand").wait() == "success"
    assert client.version("demo-ctr").served
    assert up.call("GET", "/importErrors")["import_errors"] == []


def preempt(run, task, client, home):
    """Once it has made some progress. Gives the job as it ends."""
    [job] = eventually(lambda: run.jobs(client, task))
    eventually(lambda: (now := client.job(job.id).progress) and (now.checkpoints or now.metrics))
    launcher_of(home, job.id, 1).terminate()
    assert run.wait() == "success", run.log(task)
    assert [a.failure and a.failure.cause for a in client.job(job.id).attempts] == ["stopped", None]
    assert any("Resuming" in line for line in client.log(job.id).lines)
    return client.job(job.id)


def test_the_supervised_dag_learns_fashion_mnist_on_two_workers_through_a_preemption(up, client, home):
    job = preempt(up.trigger("supervised_training", "first"), "train", client, home)
    version = client.version("fashion")
    assert (version.served, version.samples) == (True, 60_000 * version.spec.training.epochs)
    assert (version.metrics["accuracy"] >= 0.91, version.metrics["noise_scale"] > 0) == (True, True)
    assert job.attempts[-1].transport == "shared memory"


def test_torch_ddp_on_two_preempted_workers_matches_one(up, client, home):
    python = str(programs.torch_python())
    job = preempt(up.trigger("torch_ddp", "first", python=python), "ddp", client, home)
    assignment = client.assignment(job.id)
    alone = client.wait(client.start(assignment.work, Resources(workers=1), code=assignment.code).id)
    assert job.result.metrics["accuracy"] == pytest.approx(alone.result.metrics["accuracy"], abs=0.005)
    assert job.result.metrics["accuracy"] > 0.8


def test_the_examples_of_fit_and_of_a_function_learn(up, client):
    fit, game = up.trigger("keras_fit", "first"), up.trigger("cartpole", "first")
    assert (fit.wait(), game.wait()) == ("success", "success"), fit.log("fit") + game.log("cartpole")
    assert client.version("fashion-fit@1").metrics["val_accuracy"] > 0.85
    returned = up.call("GET", f"{game.path}/taskInstances/cartpole/xcomEntries/return_value")["value"]
    assert float(returned) == client.version("cartpole@1").metrics["episode_length"] > 300


def test_everything_listens_on_loopback_and_ends_on_ctrl_c(up, client, home, go):
    eventually(lambda: not client.jobs(active=True))
    launcher = launcher_of(home, held_job(up.trigger("held", "last"), client).id, 1)
    processes = [
        *psutil.Process(up.process.pid).children(recursive=True),
        server_of(home),
        launcher,
        *launcher.children(),
    ]
    pids = {process.pid for process in processes}
    assert {c.laddr.ip for c in psutil.net_connections() if c.pid in pids and c.status == "LISTEN"} == {
        "127.0.0.1"
    }
    assert up.http.get("/dags", headers={"Authorization": ""}).status_code == 401

    up.stop()
    assert up.process.returncode == 0
    assert not local_server.is_running()
    eventually(lambda: all(map(is_gone, processes)), 10)
