"""After `helm install` on a real node: real pods train, are disturbed, and serve."""

import json
import time

import httpx
import pyarrow.parquet as pq
import pytest

from starloom.cli.local_airflow import LocalAirflow
from starloom.cli.processes import stop_trees
from starloom.clicks import write_clicks
from starloom.errors import ForbiddenError, SpecError, UnavailableError
from starloom.spec.loading import load_spec
from starloom.spec.resources import Resources
from starloom.spec.work import Predict, Stage
from starloom.storage.checkpoints import Checkpoint
from starloom.storage.stores import Stores
from tests.live import helm_release
from tests.live.helm_release import NAMESPACE
from tests.support import own_models
from tests.support.processes import eventually, is_gone
from tests.support.samples import clicks, spec_for, write_parts, write_spec
from tests.testbed import image
from tests.testbed.node import NAME as NODE
from tests.testbed.server import SECRET

DAY, ROWS = "2026-01-02", 600_000


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    with (
        helm_release.installed(tmp_path_factory.mktemp("cluster")) as release,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in release.s3.environment.items():
            patch.setenv(name, value)
        yield release


@pytest.fixture(autouse=True)
def explain(release):
    """Shown only if the test fails."""
    yield
    print(release.plane.kubectl("get", "pods", "--all-namespaces"), *release.server_logs())


@pytest.fixture(scope="module")
def news(release):
    return release.add_space("news")


@pytest.fixture(scope="module")
def small(release):
    return write_parts(release.home / "examples/small", clicks(200))


def ended(client, job_id, seconds=90):
    try:
        eventually(lambda: not client.job(job_id).is_active, seconds, ignoring=UnavailableError)
    finally:
        print(client.job(job_id), *client.log(job_id).lines, sep="\n")
    return client.job(job_id)


def stage(client, release, samples, **resources):
    """A job that is quick, since it needs no TensorFlow."""
    spec, destination = load_spec(spec_for(samples)).spec, release.s3.make_bucket(f"out-{time.time_ns()}")
    work = Stage(spec=spec, samples=client.pin([samples]), destination=f"{destination}/staged")
    return client.start(work, Resources(**resources))


def hold_in_training(release, client, job_id, attempt):
    """Freezes both ranks in the middle of the epoch, so that nothing depends on how fast they are."""

    def is_training():
        job = client.job(job_id)
        assert job.is_active, job
        return (
            len(job.attempts) == attempt
            and job.progress
            and job.progress.phase.startswith("epoch")
            and job.progress.done
        )

    eventually(is_training, 90)
    ranks = release.ranks()
    assert len(ranks) == 2
    for rank in ranks:
        rank.suspend()
    return ranks


def test_a_space_needs_a_store_and_samples_that_pods_can_reach(release, news, small, tmp_path):
    with pytest.raises(SpecError, match="first run `starloom spaces set-store`"):
        release.client.train(spec_for(small))
    with pytest.raises(SpecError, match="first run `starloom drive set-store`"):
        release.client.drive.put(small)
    with pytest.raises(SpecError, match=f"Pods cannot reach {tmp_path}/part-0.parquet"):
        news.train(spec_for(write_parts(tmp_path, clicks(5))))
    with pytest.raises(SpecError, match=r"never start\. It needs 1 worker \(each with 999 cores"):
        news.train(spec_for(small, resources={"cpus": 999}))
    assert news.jobs() == []


def test_the_dag_ends_with_the_same_bits_through_an_eviction_a_kill_and_a_dead_server(
    release, news, small, monkeypatch
):
    urgent = release.add_space("urgent")
    urgent.set_quota("urgent", "cpu", 1000)
    write_clicks(f"{release.home}/examples/clicks/dt={DAY}", ROWS)
    connection = {
        "conn_type": "starloom",
        "host": release.url,
        "password": release.token,
        "extra": {"space": "news"},
    }
    monkeypatch.setenv("AIRFLOW_CONN_STARLOOM_DEFAULT", json.dumps(connection))
    monkeypatch.setenv("STARLOOM_HOME", str(release.home))
    (airflow := LocalAirflow(release.home / "airflow", "http://test.invalid")).prepare()
    run = airflow.start("dags", "test", "feed_batch_offline", "2026-01-03")
    try:
        job_id = eventually(news.jobs)[0].id

        ranks = hold_in_training(release, news, job_id, attempt=1)
        pods = release.objects("pods", "news")
        assert [pod["spec"]["nodeName"] for pod in pods] == [NODE, NODE]
        assert {rank.uids().real for rank in ranks} == {50_000}
        assert SECRET not in json.dumps(pods)
        assert not any("projected" in volume for pod in pods for volume in pod["spec"]["volumes"])
        [node] = urgent.cluster().nodes
        assert (node.high, node.low) == (0, 0.5)
        high = stage(urgent, release, small, priority="high", cpus=node.capacity - node.others)
        eventually(
            lambda: all("deletionTimestamp" in pod["metadata"] for pod in release.objects("pods", "news")), 30
        )
        assert "saved their place" in urgent.job(high.id).reason
        for rank in ranks:
            rank.resume()
        assert ended(urgent, high.id).state == "succeeded"

        first, second = hold_in_training(release, news, job_id, attempt=2)
        second.kill()
        first.resume()

        ranks = hold_in_training(release, news, job_id, attempt=3)
        assert sum("runs the controller" in log for log in release.server_logs()) == 1
        servers = release.node.processes("8585")
        assert len(servers) == 2
        for server in servers:
            server.kill()
        eventually(lambda: all(map(is_gone, servers)))
        for rank in ranks:
            rank.resume()

        job = ended(news, job_id)
        assert run.wait(120) == 0, airflow.log_of("dags").read_text()[-5000:]
    finally:
        stop_trees([run])
        urgent.set_quota("urgent", "cpu", None)
    assert [a.failure and a.failure.cause for a in job.attempts] == ["preempted", "crash", None]
    assert f'Job {high.id} of space "urgent" needs its room' in job.attempts[0].failure.message
    assert "was killed by signal 9" in job.attempts[1].failure.message
    assert sum("Resuming after step" in line for line in news.log(job_id).lines) == 2
    assert (job.attempts[-1].transport, job.result.samples) == ("Gloo", ROWS)
    assert (news.version("demo-ctr").model, news.version("demo-ctr").image) == (job.model, image.IMAGE)

    undisturbed = ended(news, news.start(news.assignment(job_id).work).id)
    assert (len(undisturbed.attempts), undisturbed.result.metrics) == (1, job.result.metrics)
    ours, theirs = (
        Checkpoint(Stores(release.s3.access), each.result.checkpoint).manifest for each in (job, undisturbed)
    )
    assert [part.sha256 for part in ours.parts] == [part.sha256 for part in theirs.parts]

    leftovers = "jobs,pods,services,secrets,networkpolicies"
    eventually(
        lambda: (
            [each["metadata"]["name"] for each in release.objects(leftovers, "news")] == ["starloom-closed"]
        ),
        30,
    )


def test_a_users_exception_is_named_and_outlasts_its_pods(release, news, small, tmp_path):
    spec = write_spec(tmp_path, small, model=own_models.model("raising"), resources={"workers": 2})
    job_id = ended(news, news.train(spec).id).id
    eventually(lambda: release.objects("pods", "news") == [], 30)
    job = news.job(job_id)
    assert (job.failure.message, len(job.attempts)) == (
        "Worker 1 raised RuntimeError: the model's own fault",
        1,
    )
    assert any(line.startswith("[1]") and "own_models.py" in line for line in news.log(job_id).lines)


def test_a_drained_pod_is_named_and_a_stall_shows_every_pods_stack(release, news, small, tmp_path):
    model = own_models.model("waiting", until="never", rank="1")
    job_id = news.train(
        write_spec(tmp_path, small, model=model, resources={"workers": 2, "stall_timeout": "3s"})
    ).id
    eventually(lambda: len(release.ranks()) == 2, 60)
    pod = release.objects("pods", "news")[0]["metadata"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod["name"]}}
    release.plane.api().call("POST", "pods", pod["namespace"], f"{pod['name']}/eviction", eviction)
    job = ended(news, job_id)
    assert [attempt.failure.cause for attempt in job.attempts] == ["preempted", "stall"]
    assert "Kubernetes evicted pod" in job.attempts[0].failure.message
    _, waiter, sleeper = job.failure.message.split("\n\nWorker ")
    assert ("in alltoall" in waiter, "own_models.py" in sleeper) == (True, True)


@pytest.mark.parametrize(
    ("name", "words"),
    [("localhost/absent:1", "is not present"), (image.BARE, "could not run Starloom's worker")],
)
def test_a_wrong_image_fails_the_job_at_once(release, news, small, name, words):
    job = ended(news, stage(news, release, small, image=name).id)
    assert (job.failure.cause, len(job.attempts), words in job.failure.message) == ("image", 1, True)


def test_a_job_that_asks_for_a_gpu_and_sees_none_says_so(release, news, small):
    gpus = '{"status": {"capacity": {"nvidia.com/gpu": "2"}, "allocatable": {"nvidia.com/gpu": "2"}}}'
    release.plane.kubectl("patch", "node", NODE, "--subresource=status", "--patch", gpus)
    job = ended(news, eventually(lambda: stage(news, release, small, gpu=True), 30, ignoring=SpecError).id)
    assert "TensorFlow sees 0 GPUs" in job.failure.message


def test_the_server_may_touch_only_its_spaces_namespaces(release):
    api = release.plane.api(
        release.plane.kubectl("create", "token", "starloom-server", "-n", NAMESPACE).strip()
    )
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "starloom-space"}
    for method, kind, namespace, body in [
        ("GET", "secrets", "starloom-space-news", None),
        ("GET", "secrets", NAMESPACE, None),
        ("POST", "secrets", "default", {"metadata": {"name": "x"}}),
        (
            "POST",
            "rolebindings",
            "starloom-space-news",
            {"metadata": {"name": "x"}, "roleRef": role | {"name": "admin"}},
        ),
    ]:
        with pytest.raises(ForbiddenError):
            api.call(method, kind, namespace, body=body)
    for kind, namespace, more in [("namespaces", "", {}), ("rolebindings", "default", {"roleRef": role})]:
        with pytest.raises(SpecError, match="keeps to its spaces' namespaces"):
            api.call("POST", kind, namespace, body={"metadata": {"name": "x"}} | more)


def test_after_an_upgrade_the_chart_serves_the_model_as_warm_pods_score_it(release, news, tmp_path):
    keys = release.s3.environment | {"AWS_EC2_METADATA_DISABLED": "true"}
    release.add_secret("serving", STARLOOM_TOKEN=release.token, STARLOOM_SERVE_TOKEN="for-callers", **keys)
    release.apply(
        {"demo": {"model": "demo-ctr", "space": "news", "secret": "serving", "replicas": 1}}, warm_pods=2
    )
    rows = pq.read_table(f"{release.home}/examples/clicks/dt={DAY}/validation.parquet").slice(0, 5)
    headers = {"Authorization": "Bearer for-callers"}
    request = {"candidates": rows.drop(["click"]).to_pylist()}
    served = httpx.post(f"{release.url_of('serve-demo')}/v1/score", json=request, headers=headers).json()

    # Through a dataset in the store, whose links are not in the pods' Secrets.
    bucket = release.s3.make_bucket("scores")
    store = Stores(release.s3.access).at(bucket)
    with open(f"{write_parts(tmp_path, rows)}/part-0.parquet", "rb") as content:
        store.write(f"{bucket}/rows.parquet", content)
    news.datasets.register("rows", [f"{bucket}/rows.parquet"])
    work = Predict(model="demo-ctr", samples=news.pin(["dataset://rows"]), output=f"{bucket}/scores.parquet")
    assert ended(news, news.start(work).id).state == "succeeded"

    assert news.datasets.audit("rows")[0].action == "mount"

    used = release.await_warm("news", 2)
    assert [(each.kind, each.high) for each in news.cluster().usage] == [("cpu", 0.5)]
    job_id = news.start(work, Resources(workers=2)).id
    eventually(lambda: news.job(job_id).state != "queued")
    assert release.objects("jobs", "news") == []
    assert ended(news, job_id).state == "succeeded"
    scores = pq.read_table(store.open(store.stat(work.output)))["score"].to_pylist()
    assert served["score"] == pytest.approx(scores, abs=1e-6)
    eventually(lambda: not {pod["metadata"]["name"] for pod in release.objects("pods", "news")} & {*used}, 30)
