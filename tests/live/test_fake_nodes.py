"""The Kubernetes backend under a real control plane, with 100 made-up GPU nodes."""

from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from starloom.cluster.kubernetes.backend import KubernetesBackend
from starloom.errors import SpecError, UnavailableError
from starloom.server.controller import Controller
from starloom.server.scheduling import Scheduler
from tests.support import fake_nodes
from tests.support.fake_nodes import GPU, FakeCluster, switch_of, workers_in
from tests.support.processes import eventually
from tests.testbed.kubernetes import ControlPlane

ONE_NODE = {"node_selector": {"kubernetes.io/hostname": "gpu-07"}}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        fake_nodes.add_nodes(plane.api())
        yield plane


@pytest.fixture
def make(plane, tmp_path, monkeypatch):
    monkeypatch.setenv("STARLOOM_HOME", str(tmp_path))
    made = []
    yield lambda **options: made.append(FakeCluster(plane.api(), tmp_path, **options)) or made[-1]
    for cluster in made:
        cluster.close()


def submit(cluster, key="k", **resources):
    return cluster.submit(key, resources={"gpu": True} | resources)


def nodes_of(pods):
    return Counter(pod["spec"]["nodeName"] for pod in pods for _ in range(workers_in(pod)))


def first_failure(cluster, job_id):
    return cluster.until(job_id, lambda job: job.attempts[0].failure).attempts[0].failure


def container(**state):
    return [
        {"name": "worker", "image": "gpu", "imageID": "", "ready": False, "restartCount": 0, "state": state}
    ]


def test_a_job_is_bound_where_it_was_planned_with_a_pod_a_node_and_its_ports_closed(make, plane):
    cluster = make(rdma={"resource": "rdma/hca", "network": "roce"})
    job_id = submit(cluster, workers=32, gdr="required")
    pods = cluster.bound(job_id)
    assert (list(map(workers_in, pods)), len(set(map(switch_of, nodes_of(pods))))) == ([8] * 4, 1)
    assert sorted(nodes_of(pods)) == cluster.job(job_id).attempts[0].nodes
    assert pods[0]["spec"]["containers"][0]["resources"]["limits"]["rdma/hca"] == "8"
    own, closed = (each["spec"] for each in plane.get("networkpolicies", "-n", cluster.namespace)["items"])
    assert (own["ingress"], "ingress" in closed) == ([{"from": [{"podSelector": own["podSelector"]}]}], False)
    for policy in (own, closed):
        assert policy["podSelector"]["matchLabels"].items() <= pods[0]["metadata"]["labels"].items()


def test_starting_twice_is_harmless_and_a_new_server_adopts_what_was_started_whole(make, monkeypatch):
    cluster = make()
    start, other = cluster.backend.start, KubernetesBackend(cluster.api, cluster.site)
    with monkeypatch.context() as patch:
        patch.setattr(cluster.backend, "start", lambda *given: (start(*given), other.start(*given)))
        cluster.bound(whole := submit(cluster, "whole", workers=16))
    other.close()
    monkeypatch.setattr(cluster.backend, "_open_gates", lambda *_: None)
    half = submit(cluster, "half", restarts=0)

    cluster.backend.close()
    cluster.backend = KubernetesBackend(cluster.api, cluster.site)
    cluster.controller = Controller(cluster.catalog, Scheduler(cluster.backend))
    cluster.bound(half, attempt=2)
    assert (len(cluster.pods(whole)), len(cluster.job(whole).attempts)) == (2, 1)


def test_no_pod_starts_while_another_of_the_job_is_refused(make, plane):
    cluster = make()
    plane.kubectl("create", "namespace", cluster.namespace)
    plane.kubectl("create", "quota", "few", "--hard", "pods=1", "-n", cluster.namespace)
    job_id = submit(cluster, workers=16)
    cluster.until(job_id, lambda job: "exceeded quota" in (job.reason or "") and cluster.pods())
    assert [pod["spec"].get("nodeName") for pod in cluster.pods()] == [None]


def test_what_can_never_run_is_refused_at_once(make):
    cluster = make()
    for resources, words in [
        ({"workers": 801}, "the whole cluster has room for 800"),
        ({"gpu": "a100"}, 'Did you mean "A100"'),
        ({"cpus": 97}, "room for 0"),
        ({"workers": 2, "gdr": "required"}, "the site profile has no `rdma`"),
    ]:
        with pytest.raises(SpecError, match=words):
            submit(cluster, **resources)


def test_gdr_that_is_only_preferred_is_left_out_where_nodes_lack_the_device(make):
    cluster = make(rdma={"resource": "rdma/absent"})
    pod, _ = cluster.bound(submit(cluster, workers=16))
    assert list(pod["spec"]["containers"][0]["resources"]["limits"]) == [GPU]


def test_others_pods_count_and_a_range_of_workers_shrinks_and_grows(make, plane):
    cluster = make(policy={"grow_after": 0.1}, **ONE_NODE)
    containers = [{"name": "theirs", "image": "x", "resources": {"limits": {GPU: "2"}}}]
    theirs = {"metadata": {"name": "theirs"}, "spec": {"nodeName": "gpu-07", "containers": containers}}
    cluster.api.call("POST", "pods", "default", body=theirs)
    eventually(lambda: any(node.taken.gpus for node in cluster.backend.survey().nodes), 10)
    low = submit(cluster, "low", workers=8, min_workers=2, priority="low")
    cluster.bound(low)
    cluster.bound(submit(cluster, "high", workers=3))
    cluster.bound(low, attempt=2)
    cluster.api.delete("pods", "default", "theirs", gracePeriodSeconds=0)
    cluster.bound(low, attempt=3)
    attempts = cluster.job(low).attempts
    assert [(a.workers, a.failure and a.failure.cause) for a in attempts] == [
        (6, "preempted"),
        (3, "preempted"),
        (5, None),
    ]


def _reclaim(minutes):
    return {
        "metadata": {
            "annotations": {"starloom/reclaim-at": str(datetime.now(UTC) + timedelta(minutes=minutes))}
        }
    }


def _ready(status):
    return {"status": {"conditions": [{"type": "Ready", "status": status}]}}


@pytest.mark.parametrize(
    ("part", "change", "undo", "cause", "words"),
    [
        (
            "",
            {"spec": {"unschedulable": True}},
            {"spec": {"unschedulable": False}},
            "preempted",
            "is cordoned",
        ),
        ("", _reclaim(25), _reclaim(600), "preempted", "is being reclaimed"),
        ("/status", _ready("Unknown"), _ready("True"), "node", "was lost"),
    ],
)
def test_a_job_moves_off_its_node_at_no_cost(make, part, change, undo, cause, words):
    cluster = make()
    job_id = submit(cluster, workers=8, restarts=0)
    [node] = nodes_of(cluster.bound(job_id))
    cluster.api.call("PATCH", "nodes", name=node + part, body=undo)
    assert cluster.until(job_id, lambda job: job.reason is None).attempts[0].ended is None
    cluster.api.call("PATCH", "nodes", name=node + part, body=change)
    try:
        assert node not in nodes_of(cluster.bound(job_id, attempt=2))
    finally:
        cluster.api.call("PATCH", "nodes", name=node + part, body=undo)
    failure = first_failure(cluster, job_id)
    assert (failure.cause, words in failure.message) == (cause, True)


@pytest.mark.parametrize(
    ("status", "cause", "words", "is_over"),
    [
        (
            {
                "phase": "Failed",
                "containerStatuses": container(terminated={"exitCode": 137, "reason": "OOMKilled"}),
            },
            *("memory", "Raise resources.memory", True),
        ),
        (
            {"containerStatuses": container(waiting={"reason": "ImagePullBackOff", "message": "not found"})},
            *("image", "cannot be pulled or run: not found", True),
        ),
        (
            {"phase": "Failed", "reason": "Evicted", "message": "The node was low on ephemeral-storage."},
            *("eviction", "low on ephemeral-storage", False),
        ),
        (
            {"phase": "Failed", "containerStatuses": container(terminated={"exitCode": 139})},
            *("crash", "killed by signal 11", False),
        ),
    ],
)
def test_a_pods_failure_is_named(make, status, cause, words, is_over):
    cluster = make(pull_timeout=0.1)
    job_id = submit(cluster)
    cluster.set_status(*cluster.bound(job_id), **status)
    failure = first_failure(cluster, job_id)
    assert (failure.cause, words in failure.message, cluster.job(job_id).is_active) == (
        cause,
        True,
        not is_over,
    )


def test_what_the_catalog_does_not_know_is_reaped(make, plane):
    cluster = make()
    cluster.bound(submit(cluster))

    def is_clean():
        cluster.backend.tidy([], {})
        fake_nodes.confirm_deletions(cluster.api, cluster.selector)
        return not plane.get("jobs,pods,secrets,services", "-n", cluster.namespace)["items"]

    eventually(is_clean, 30)


def test_kueue_is_handed_a_suspended_job_and_may_take_it_back(make, plane):
    """The test does what Kueue would: it changes `suspend`."""
    cluster = make(kueue_queue="team", **ONE_NODE)
    job_id = submit(cluster, workers=4, restarts=0)
    cluster.until(job_id, lambda job: job.reason == 'It waits for Kueue to admit it from the queue "team".')
    [job] = plane.get("jobs", "-n", cluster.namespace)["items"]
    assert (job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"], cluster.pods()) == ("team", [])
    for suspend in (False, True):
        cluster.api.call(
            "PATCH", "jobs", cluster.namespace, job["metadata"]["name"], {"spec": {"suspend": suspend}}
        )
        assert suspend or nodes_of(cluster.bound(job_id)) == {"gpu-07": 4}
    assert first_failure(cluster, job_id).message == "Kueue took its place back."
    cluster.until(job_id, lambda job: len(job.attempts) == 2)


def test_an_outage_ends_no_job_and_what_changed_meanwhile_is_seen(make, plane):
    cluster = make()
    running = submit(cluster, "running")
    [node] = nodes_of(cluster.bound(running))
    plane.crash_api()
    try:
        eventually(lambda: not _answers(cluster), 10)
        waiting = submit(cluster, "waiting", gpu=False)
        assert "Kubernetes does not answer" in cluster.job(waiting).reason
        assert cluster.job(running).attempts[0].ended is None
    finally:
        plane.start_api()
    cluster.api.delete("nodes", "", node)
    assert cluster.until(running, lambda job: job.attempts[0].failure).attempts[0].failure.cause == "node"
    assert cluster.until(waiting, lambda job: job.attempts).attempts[0].ended is None


def _answers(cluster):
    try:
        return cluster.backend.survey()
    except UnavailableError:
        return None
