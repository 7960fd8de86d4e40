"""The server as a process: its election, its token and its secrets."""

import json
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import httpx
import psutil
import pyarrow.parquet as pq
import pytest

from starloom.client import Client, local_server
from starloom.errors import NotFoundError, SpecError, UnavailableError
from starloom.spec.work import Export, Predict
from starloom.storage.stores import Stores
from tests.support import own_models
from tests.support.places import Place
from tests.support.processes import eventually, free_port, is_gone, server_of, starloom
from tests.support.samples import clicks, write_parts, write_spec
from tests.testbed.server import SECRET


@pytest.fixture
def http(client, home):
    client.health()
    address = json.loads((home / "server.json").read_text())
    with httpx.Client(
        base_url=address["url"], headers={"Authorization": f"Bearer {address['token']}"}, trust_env=False
    ) as http:
        yield http


def test_clients_that_start_together_elect_one_server_on_loopback(home):
    local_server.stop()
    with ThreadPoolExecutor(4) as pool:
        assert [done.returncode for done in pool.map(starloom, ["jobs"] * 4)] == [0] * 4
    servers = [p for p in psutil.process_iter(["cwd", "cmdline"]) if p.info["cwd"] == str(home)]
    assert servers == [server_of(home)]
    assert {c.laddr.ip for c in servers[0].net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
    for name in ("server.json", "catalog.db", "catalog.key"):
        assert stat.S_IMODE((home / name).stat().st_mode) == 0o600
    assert "already running" in starloom("server", "run", "--port", free_port()).stderr


def test_an_idle_server_exits(tmp_path, monkeypatch):
    monkeypatch.setenv("STARLOOM_HOME", str(tmp_path))
    monkeypatch.setenv("STARLOOM_IDLE_EXIT", "2s")
    Client().health()
    server = server_of(tmp_path)
    eventually(lambda: is_gone(server))
    assert not (tmp_path / "server.json").exists()


def test_every_route_needs_the_token(http):
    routes = [
        (m, path) for path, methods in http.get("/v1/openapi.json").json()["paths"].items() for m in methods
    ]
    assert len(routes) > 10
    for method, path in [*routes, ("GET", "/v1/openapi.json"), ("GET", "/nowhere")]:
        for header in ("", "Bearer", "Bearer wrong"):
            assert http.request(method, path, headers={"Authorization": header}).status_code == 401


def test_malformed_requests_are_refused_without_echoing_secrets(http, client):
    answer = http.post(
        "/v1/jobs", json={"key": "k", "access": {"s3": {"secret_key": SECRET}}, "code": {"../a.py": ""}}
    )
    assert answer.status_code == 422
    assert "body.work: this key is required" in answer.json()["message"]
    assert "must stay inside the bundle" in answer.json()["message"]
    assert SECRET not in answer.text
    assert http.get(f"/v1/jobs/{2**70}").status_code == 422
    for reference in ("a/../b?c", "a@x", "a@" + "9" * 30):
        with pytest.raises(NotFoundError, match="There is no model"):
            client.version(reference)


def test_an_oversized_request_is_refused_before_it_is_read(http):
    connection = HTTPConnection(http.base_url.host, http.base_url.port, timeout=30)
    connection.request("POST", "/v1/jobs", headers={**http.headers, "Content-Length": str(2**40)})
    assert connection.getresponse().status == 413
    connection.close()


def test_a_configured_server_that_is_silent_is_an_error_and_no_other_is_started(tmp_path, monkeypatch):
    monkeypatch.setenv("STARLOOM_HOME", str(tmp_path))
    with pytest.raises(UnavailableError, match="does not answer"):
        Client(f"http://127.0.0.1:{free_port()}", "token").jobs()
    assert not local_server.is_running()


def test_a_store_that_cannot_be_written_is_refused(client, s3_server):
    with pytest.raises(SpecError, match="cannot write, read and delete in s3://no-such-bucket"):
        client.set_store("s3://no-such-bucket", s3_server.access)


def test_a_job_runs_wholly_in_s3_and_leaves_its_secret_nowhere(
    client, home, bucket, s3_server, tmp_path, monkeypatch
):
    local_server.stop()
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    store = Stores(s3_server.access).at(bucket)
    with open(
        f"{write_parts(tmp_path / 'clicks', clicks(500), row_group_size=200)}/part-0.parquet", "rb"
    ) as file:
        store.write(f"{bucket}/clicks/part-0.parquet", file)
    client.set_store(f"{bucket}/store", s3_server.access)

    spec = write_spec(tmp_path, f"{bucket}/clicks", model=own_models.model("talkative", words=SECRET[::-1]))
    trained = client.wait(client.train(spec).id)
    assert trained.result.checkpoint.url.startswith(f"{bucket}/store/jobs/")
    assert any(
        line.startswith("[0] *** {") and "AWS_SECRET" not in line for line in client.log(trained.id).lines
    )

    # The version is still found after the space has moved on, and its code after it was deleted.
    client.set_store(str(tmp_path / "elsewhere"), s3_server.access)
    (tmp_path / "own_models.py").unlink()
    samples = client.pin([f"{bucket}/clicks/*.parquet"])
    predicted = client.start(Predict(model=trained.model, samples=samples, output=f"{bucket}/scores.parquet"))
    exported = client.start(Export(model=trained.model, destination=str(tmp_path / "export")))
    assert [client.wait(job.id).failure for job in (predicted, exported)] == [None, None]
    with store.open(store.stat(f"{bucket}/scores.parquet")) as scores:
        assert pq.read_metadata(scores).num_rows == 500
    assert (tmp_path / "export/clicks/1/manifest.json").read_bytes() == store.read(
        trained.result.checkpoint.url
    )

    assert [path for path in home.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []


@pytest.mark.parametrize(
    "modules", ["tensorflow, starloom.storage.signed", "starloom.worker.rank, tensorflow"]
)
def test_objects_are_read_whether_tensorflow_and_its_own_libcurl_come_first_or_last(
    modules, bucket, s3_server
):
    place = Place(bucket, s3_server.access)
    link = place.store.link(place.put("file", b"rows"), 600)
    script = f"import starloom, {modules}; print(starloom.storage.transfer.get({link!r}).content)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "b'rows'\n"


@pytest.mark.parametrize(
    ("module", "banned"),
    [
        ("starloom.cli.main", "tensorflow numba pyarrow boto3 kubernetes numpy airflow sqlalchemy"),
        ("starloom.dags.feed_batch_offline", "tensorflow numba pyarrow boto3 kubernetes"),
        (
            "starloom.dags.feed_batch_online, starloom.dags.feed_streaming_training",
            "tensorflow numba pyarrow boto3 kubernetes confluent_kafka",
        ),
        ("starloom.server.main", "tensorflow numba pyarrow airflow"),
        ("starloom.worker.rank, starloom.feed.learner", "airflow sqlalchemy kubernetes horovod"),
    ],
)
def test_each_part_imports_only_what_it_needs(module, banned, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path))
    script = f"import sys, {module}; print(sorted(set({banned.split()}) & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1] == "[]"
