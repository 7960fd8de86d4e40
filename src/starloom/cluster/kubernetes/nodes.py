"""Kubernetes's nodes, and what others' pods take of them, in the planner's terms."""

import math
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from kubernetes.utils import parse_quantity

from starloom.cluster.kubernetes.api import Object
from starloom.cluster.kubernetes.profile import SiteProfile
from starloom.cluster.state import Amounts, Node
from starloom.spec.resources import CPU

#: An annotation with the time at which a node will be taken away.
RECLAIM_AT = "starloom/reclaim-at"

#: Kubernetes and autoscalers set these for a while. A node that has any other is set aside for good.
_PASSING_TAINTS = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/", "ToBeDeleted", "karpenter.sh/")


class NodeState(NamedTuple):
    node: Node
    is_ready: bool
    reclaim_at: float

    def at(self, now: float, site: SiteProfile, taken: Iterable[Amounts]) -> Node:
        is_due = now >= self.reclaim_at - site.reclaim_notice
        closed = self.node.closed or ("is being reclaimed" if is_due else None)
        return self.node._replace(closed=closed, taken=_total(taken))


def read_node(site: SiteProfile, found: Object) -> tuple[str, NodeState]:
    metadata, spec, status = found["metadata"], found["spec"], found["status"]
    labels, capacity = metadata.get("labels", {}), _amounts(site, status.get("allocatable", {}))
    taints = [taint for taint in spec.get("taints", ()) if taint["effect"] != "PreferNoSchedule"]

    def barring(*, gpu: bool) -> list[str]:
        tolerations = site.tolerations_of(gpu=gpu)
        return [taint["key"] for taint in taints if not any(t.tolerates(taint) for t in tolerations)]

    kinds = {CPU: False} | ({labels.get(site.gpu_type_label, "gpu"): True} if capacity.gpus else {})
    kinds = {
        kind: gpu
        for kind, gpu in kinds.items()
        if site.node_selector.items() <= labels.items()
        and all(key.startswith(_PASSING_TAINTS) for key in barring(gpu=gpu))
    }
    is_ready = any(c["type"] == "Ready" and c["status"] == "True" for c in status.get("conditions", ()))
    closed = None
    if not is_ready:
        closed = "is not ready"
    elif spec.get("unschedulable"):
        closed = "is cordoned"
    elif keys := barring(gpu=True):
        closed = f"has the taint {keys[0]}"
    node = Node(
        metadata["name"], capacity, frozenset(kinds), labels.get(site.switch_label, ""), closed=closed
    )
    return node.name, NodeState(node, is_ready, _reclaim_at(metadata.get("annotations", {}).get(RECLAIM_AT)))


def read_foreign_pod(site: SiteProfile, found: Object) -> tuple[str, Amounts]:
    """Its node, and what kube-scheduler counts it as."""
    spec = found["spec"]

    def asked(part: Object) -> Amounts:
        return _amounts(site, part.get("resources", {}).get("requests", {}))

    sidecars, peaks = list[Amounts](), [asked(spec)]
    for container in spec.get("initContainers", ()):
        peaks.append(_total([*sidecars, asked(container)]))
        if container.get("restartPolicy") == "Always":
            sidecars.append(asked(container))
    peaks.append(_total([*sidecars, *map(asked, spec["containers"])]))
    peak = Amounts(*map(max, *peaks))
    return spec["nodeName"], _total([peak, _amounts(site, spec.get("overhead", {})), Amounts(slots=1)])


def _amounts(site: SiteProfile, quantities: dict[str, str]) -> Amounts:
    def amount(name: str, scale: int = 1) -> int:
        return math.ceil(parse_quantity(quantities[name]) * scale) if name in quantities else 0

    rdma = amount(site.rdma.resource) if site.rdma else 0
    return Amounts(amount(site.gpu_resource), amount("cpu", 1000), amount("memory"), rdma, amount("pods"))


def _total(amounts: Iterable[Amounts]) -> Amounts:
    return Amounts(*map(sum, zip(*amounts, strict=True)))


def _reclaim_at(text: str | None) -> float:
    """A notice whose time cannot be read is taken to mean now. One without a zone is in UTC."""
    if text is None:
        return math.inf
    with suppress(ValueError):
        moment = datetime.fromisoformat(text.strip())
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    return 0.0
