"""What a pod's status says: whether it has ended, why, or why it has not started."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Self

from starloom.cluster.blame import STOPPED, describe_exit
from starloom.cluster.kubernetes.api import Object
from starloom.cluster.kubernetes.objects import ATTEMPT, CONTAINER, GATE, INDEX, NUDGE, WARM
from starloom.cluster.kubernetes.profile import SiteProfile
from starloom.spec.work import Failure

#: The pods that no attempt has claimed.
WARM_GROUP = ""

_HOPELESS = ("InvalidImageName", "ErrImageNeverPull")
_FAILING = ("ErrImagePull", "ImagePullBackOff", "CreateContainerError", "CreateContainerConfigError")
#: How long a pod waits for its node, beyond the time that pods which are leaving may take.
_BINDING_SECONDS = 30


@dataclass(frozen=True)
class Pod:
    #: As it was last seen.
    found: Object
    is_gone: bool = False

    @classmethod
    def read(cls, found: Object) -> tuple[str, Self]:
        """Pods are grouped by their attempt."""
        found["metadata"].pop("managedFields", None)
        gates = found["spec"].get("schedulingGates", [])
        spec = {"nodeName": found["spec"].get("nodeName"), "schedulingGates": gates}
        return found["metadata"]["labels"].get(ATTEMPT, WARM_GROUP), cls(
            found | {"apiVersion": "v1", "kind": "Pod", "spec": spec}
        )

    def gone(self) -> Self:
        return replace(self, is_gone=True)

    @property
    def name(self) -> str:
        return str(self.found["metadata"]["name"])

    @property
    def namespace(self) -> str:
        return str(self.found["metadata"]["namespace"])

    @property
    def annotations(self) -> dict[str, str]:
        return dict(self.found["metadata"].get("annotations", {}))

    @property
    def index(self) -> int:
        return int(self.annotations[INDEX])

    @property
    def node(self) -> str | None:
        return self.found["spec"]["nodeName"] or None

    @property
    def address(self) -> str | None:
        return self.found["status"].get("podIP") or None

    @property
    def created(self) -> float:
        return seconds_of(self.found["metadata"]["creationTimestamp"])

    @property
    def is_gated(self) -> bool:
        return {"name": GATE} in self.found["spec"]["schedulingGates"]

    @property
    def is_warm(self) -> bool:
        """Or was, until an attempt claimed it."""
        return WARM in self.found["metadata"]["labels"]

    @property
    def is_held(self) -> bool:
        """Whether the server has yet to let it go, which it does last of all."""
        return self.is_gated or (self.is_warm and NUDGE not in self.annotations)

    @property
    def is_running(self) -> bool:
        return bool(self._state("running"))

    @property
    def is_leaving(self) -> bool:
        return self.is_gone or "deletionTimestamp" in self.found["metadata"]

    @property
    def has_ended(self) -> bool:
        return self.is_gone or self.found["status"].get("phase") in ("Succeeded", "Failed")

    @property
    def delay(self) -> str | None:
        if waiting := self._state("waiting"):
            return f"Pod {self.name} waits: {waiting.get('message') or waiting.get('reason')}"
        if (unbound := self._condition("PodScheduled", "False")).get("reason") == "Unschedulable":
            return f"Pod {self.name} has no node yet: {unbound.get('message')}"
        return None

    def disruption(self) -> Failure | None:
        """What Kubernetes did to it, whatever its workers made of that."""
        status, target = self.found["status"], self._condition("DisruptionTarget", "True")
        if self._state("terminated").get("reason") == "OOMKilled":
            return Failure(
                cause="memory",
                message=f"Pod {self.name} ran out of memory. Raise resources.memory, or add workers.",
            )
        if target.get("reason") in ("DeletionByPodGC", "DeletionByTaintManager"):
            return self.lost()
        # The kubelet gives a pod a reason of its own when it evicts it, or will not run it.
        if why := target.get("message") or (status.get("reason") and status.get("message")):
            is_asked_for = target.get("reason") in ("EvictionByEvictionAPI", "PreemptionByScheduler")
            return Failure(
                cause="preempted" if is_asked_for else "eviction",
                message=f"Kubernetes evicted pod {self.name}: {why}",
            )
        return None

    def lost(self) -> Failure:
        return Failure(cause="node", message=f'Node "{self.node}" was lost, with pod {self.name}.')

    def silence(self, *, has_reported: bool) -> Failure:
        """Why it ended without saying how its workers did."""
        ended = self._state("terminated")
        code, words = ended.get("exitCode", 0), ended.get("message", "").strip()
        if self.is_leaving and not has_reported:
            return STOPPED
        if not ended:
            return Failure(cause="crash", message=f"Pod {self.name} was deleted.")
        if ended.get("reason") == "StartError" or (code == 1 and not has_reported):
            return Failure(cause="image", message=f"Pod {self.name} could not run Starloom's worker: {words}")
        how = describe_exit(128 - code if 128 < code < 160 else code)
        return Failure(cause="crash", message=f"Pod {self.name} {how}. {words}".strip())

    def stuck(self, now: float, site: SiteProfile) -> Failure | None:
        """Why it is not going to start."""
        waiting, age = self._state("waiting"), now - self.created
        if waiting.get("reason") in _HOPELESS or (
            waiting.get("reason") in _FAILING and age > site.pull_timeout
        ):
            image = self.found["status"]["containerStatuses"][0]["image"]
            why = waiting.get("message") or waiting["reason"]
            return Failure(cause="image", message=f'The image "{image}" cannot be pulled or run: {why}')
        # Under Kueue, a node may be on its way.
        patience = site.start_timeout if site.kueue_queue else site.stop_timeout + _BINDING_SECONDS
        if not self.node and age > patience:
            return Failure(
                cause="crash", message=f"Pod {self.name} was given no node. {self.delay or ''}".strip()
            )
        if self.found["status"].get("phase") == "Pending" and age > site.start_timeout:
            return Failure(
                cause="crash", message=f"Pod {self.name} did not start in time. {self.delay or ''}".strip()
            )
        return None

    def _state(self, name: str) -> Object:
        statuses = self.found["status"].get("containerStatuses", ())
        return next((s["state"].get(name, {}) for s in statuses if s["name"] == CONTAINER), {})

    def _condition(self, kind: str, status: str) -> Object:
        conditions = self.found["status"].get("conditions", ())
        return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), {})


def seconds_of(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
