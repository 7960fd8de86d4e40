"""Made-up GPU nodes under a real control plane. Pods are bound to them, and the caller plays the kubelet."""

import secrets

from starloom.cluster.kubernetes.backend import KubernetesBackend
from starloom.cluster.kubernetes.profile import SiteProfile
from starloom.errors import UnavailableError
from tests.support.processes import eventually
from tests.support.world import SNAPSHOT, World

NODES, NODES_A_SWITCH, GPUS = 100, 10, 8
GPU = "nvidia.com/gpu"


def switch_of(node):
    return f"switch-{int(node.removeprefix('gpu-')) // NODES_A_SWITCH}"


def add_nodes(api):
    for name in (f"gpu-{i:02}" for i in range(NODES)):
        labels = {
            "starloom/switch": switch_of(name),
            f"{GPU}.product": "A100",
            "kubernetes.io/hostname": name,
        }
        amounts = {GPU: str(GPUS), "rdma/hca": str(GPUS), "cpu": "96", "memory": "1Ti", "pods": "110"}
        status = {
            "capacity": amounts,
            "allocatable": amounts,
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        api.call("POST", "nodes", body={"metadata": {"name": name, "labels": labels}, "status": status})


def pods_of(api, selector):
    return [pod for page in api.list("pods", labelSelector=selector) for pod in page["items"]]


def confirm_deletions(api, selector):
    for pod in pods_of(api, selector):
        if "deletionTimestamp" in (metadata := pod["metadata"]):
            api.delete("pods", metadata["namespace"], metadata["name"], gracePeriodSeconds=0)


class FakeCluster(World):
    """The real controller and backend."""

    def __init__(self, api, folder, policy=None, **site):
        paths = str(folder), SNAPSHOT.files[0].url
        defaults = {
            "install": f"t{secrets.token_hex(3)}",
            "cpu": {"image": "cpu", "cpus": 1, "memory": "1Gi"},
            "gpu": {"image": "gpu", "cpus": 8, "memory": "64Gi"},
            "volumes": [{"path": path, "source": {"emptyDir": {}}} for path in paths],
            "warm_pods": 0,
        }
        self.api, self.site = api, SiteProfile(**defaults | site)
        self.backend, self.selector = (
            KubernetesBackend(api, self.site),
            f"starloom/install={self.site.install}",
        )
        self.namespace = self.site.namespace_of("default")
        super().__init__(folder, backend=self.backend, **policy or {})
        eventually(self.backend.survey, 30, ignoring=UnavailableError)

    def close(self):
        self.backend.close()
        self.api.delete("jobs", self.namespace)
        eventually(
            lambda: self.api.delete("pods", self.namespace, gracePeriodSeconds=0) or not self.pods(), 60
        )

    def pods(self, job_id=None):
        found = pods_of(self.api, self.selector)
        return [pod for pod in found if not job_id or pod["metadata"]["name"].startswith(f"job-{job_id}-")]

    def until(self, job_id, condition):
        """Runs the controller, and lets deleted pods go, until the job's view meets the condition."""

        def holds():
            confirm_deletions(self.api, self.selector)
            return condition(job := self.job(job_id)) and job

        try:
            return eventually(holds, 30)
        except AssertionError as error:
            error.add_note(repr(self.job(job_id)))
            raise

    def bound(self, job_id, attempt=1):
        """The attempt's pods, once every worker's has its node."""

        def pods():
            of_attempt = (
                p
                for p in self.pods(job_id)
                if p["metadata"]["labels"]["starloom/attempt"].endswith(f"-{attempt}")
            )
            return [pod for pod in of_attempt if pod["spec"].get("nodeName")]

        self.until(
            job_id, lambda job: len(job.attempts) == attempt and sum(map(workers_in, pods())) == job.workers
        )
        return pods()

    def set_status(self, pod, **status):
        self.api.call(
            "PATCH", "pods", self.namespace, f"{pod['metadata']['name']}/status", {"status": status}
        )


def workers_in(pod):
    return int(pod["spec"]["containers"][0]["resources"].get("limits", {}).get(GPU, 1))
