"""DAGs that read HDFS and Ceph and checkpoint through the COS proxy, under the real scheduler."""

import json
import shutil
import time
from pathlib import Path

import pytest
import yaml

from starloom.client import Client, local_server
from starloom.storage.checkpoints import Checkpoint
from tests.live.airflow_up import Up
from tests.support import formats
from tests.support.engine import assert_same_state, run_workers
from tests.support.processes import eventually
from tests.support.samples import clicks, spec_for
from tests.support.users import enrol
from tests.testbed import spark
from tests.testbed.server import KEY_ID, REGION, SECRET

ROWS, EPOCHS = 4000, 14
LONG = {
    "features": {"categorical": ["user", "item"], "numeric": ["price"]},
    "training": {"epochs": EPOCHS, "batch_size": 16},
    "checkpoints": {"every": "1s"},
    "resources": {"workers": 2},
}


@pytest.fixture(scope="module")
def places(new_place):
    return {store: new_place(store) for store in ("hdfs", "rgw", "cephfs", "cos")}


@pytest.fixture(scope="module")
def samples(tmp_path_factory, places):
    folder = tmp_path_factory.mktemp("clicks")
    for part, name in enumerate(("parquet", "orc", "csv.gz", "jsonl")):
        path = formats.write(clicks(ROWS // 4, seed=part), folder / f"part-{part}.{name}")
        for store in ("hdfs", "rgw", "cephfs"):
            places[store].put(f"clicks/{path.name}", path.read_bytes())
    return folder


@pytest.fixture(scope="module")
def undisturbed(samples, tmp_path_factory):
    return run_workers(spec_for(str(samples), **LONG), tmp_path_factory.mktemp("undisturbed"))


@pytest.fixture(scope="module")
def reader(home):
    with pytest.MonkeyPatch.context() as patch:
        # With nothing cached, each epoch needs its server.
        patch.setenv("STARLOOM_CACHE_SIZE", "1")
        return enrol(Client(), home, "reader", news="member", sport="member")


@pytest.fixture(scope="module")
def up(home, reader, client, places, hdfs, ceph, cos, tmp_path_factory):
    dags = tmp_path_factory.mktemp("dags")
    shutil.copy(Path(__file__).with_name("data_dags.py"), dags)
    (dags / "long.yaml").write_text(yaml.safe_dump(spec_for(None, **LONG)))
    client.set_store(f"{places['cos'].root}/store", places["cos"].access)
    keys = {"conn_type": "aws", "login": KEY_ID, "password": SECRET}
    connections = {
        "WAREHOUSE": {"conn_type": "webhdfs", "host": ",".join(hdfs.namenodes), "login": hdfs.user},
        "RGW": keys | {"extra": {"endpoint_url": ceph.endpoint, "region_name": REGION}},
        "COS": keys | {"extra": {"endpoint_url": cos.endpoint, "region_name": cos.region}},
        "READER": {
            "conn_type": "starloom",
            "host": local_server.ensure().url,
            "password": reader.token,
            "extra": {"space": "news"},
        },
    }
    environment = spark.environment() | {
        f"AIRFLOW_CONN_{name}": json.dumps(c) for name, c in connections.items()
    }
    up = Up(home, dags, environment | {"DATA_DAGS_ROOTS": json.dumps({n: p.root for n, p in places.items()})})
    yield up
    up.stop()


def rows_done(client, job):
    progress = client.job(job.id).progress
    return progress and (progress.phase, progress.done)


@pytest.mark.parametrize(("store", "exported_to"), [("hdfs", "rgw"), ("rgw", "cephfs"), ("cephfs", "hdfs")])
def test_a_job_outlives_a_crash_of_its_samples_server_and_of_cos(
    up, client, places, undisturbed, hdfs, ceph, cos, tmp_path, store, exported_to
):
    run, server = up.trigger(store, "first"), hdfs if store == "hdfs" else ceph
    [job] = eventually(lambda: run.jobs(client))
    eventually(lambda: (now := client.job(job.id)).failure or (now.progress and now.progress.checkpoints))
    assert client.job(job.id).failure is None
    cos.stop()
    server.stop()
    try:
        # CephFS's client has its own cache, and may read on.
        eventually(
            lambda: store == "cephfs" or rows_done(client, job) == (time.sleep(2) or rows_done(client, job))
        )
        assert not rows_done(client, job)[0].startswith(f"epoch {EPOCHS}/")
    finally:
        server.start()
        cos.start()
    if store == "hdfs":
        hdfs.fail_over()
    assert run.wait() == "success"

    job = client.job(job.id)
    assert (len(job.attempts), job.result.samples) == (1, ROWS * EPOCHS)
    assert client.version("clicks").checkpoint == job.result.checkpoint.url
    assert job.result.checkpoint.url.startswith("cos://")
    exported = job.result.checkpoint.model_copy(
        update={"url": f"{places[exported_to].root}/models/{job.model.replace('@', '/')}/manifest.json"}
    )
    list(Checkpoint(places[exported_to].stores, exported).copy(places["cephfs"].store, str(tmp_path)))
    assert_same_state(undisturbed.checkpoint, f"{tmp_path}/manifest.json")


def test_the_flow_waits_for_the_marker_and_trains_on_what_it_staged(up, client, places, samples):
    run, impatient, late = up.trigger("staged", "first"), up.trigger("impatient", "first"), places["hdfs"]
    late.put("late/part-0.csv.gz", (samples / "part-2.csv.gz").read_bytes())
    eventually(lambda: run.task("wait_for_samples")["state"] == "deferred")
    eventually(lambda: f"Waiting for _SUCCESS in {late.root}/late" in run.log("wait_for_samples"))
    late.put("late/part-1.jsonl", (samples / "part-3.jsonl").read_bytes())
    late.put("late/_SUCCESS", b"")
    assert (run.wait(), impatient.wait(), impatient.task("wait")["state"]) == (
        "success",
        "success",
        "skipped",
    )

    version = client.version("small")
    assert version.samples == ROWS // 2
    assert all(
        file.url.startswith(f"{places['cos'].root}/staged/") for file in client.snapshot(version.train).files
    )


def test_a_dag_mounts_a_dataset_as_its_connections_user(up, client, reader, new_place, samples, home):
    denied, drives = up.trigger("mounted", "denied"), new_place("rgw")
    client.datasets.register(
        "logs", [drives.put("logs/part.orc", (samples / "part-1.orc").read_bytes())], access=drives.access
    )
    assert denied.wait() == "failed"
    assert "that reader may read" in denied.log("mount")

    client.datasets.approve("logs", "reader")
    assert up.trigger("mounted", "granted").wait() == "success"
    in_news = Client(space="news")
    assert (in_news.version("small@1").datasets, in_news.jobs()[0].user) == (["logs@1"], "reader")
    for secret in (SECRET, reader.token):
        assert [
            path for path in home.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()
        ] == []


def test_spark_feeds_the_example_flow(up, client):
    assert up.trigger("feed_spark_join", "first").wait() == "success"
    version = client.version("joined-ctr")
    assert (version.served, client.job(version.job).result.dropped["filter"]) == (True, 33_333)
    assert version.metrics["calibration"] == pytest.approx(1, abs=0.3)
    assert up.call("GET", "/importErrors")["import_errors"] == []
