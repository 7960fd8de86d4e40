"""An Indexed Job and a headless Service for each attempt, or warm pods where there are some."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath

import tenacity
from pydantic import SecretStr

from starloom import __version__
from starloom.cluster.backend import Cursor, Handle, Observation, Request
from starloom.cluster.kubernetes import objects
from starloom.cluster.kubernetes.api import Api
from starloom.cluster.kubernetes.mirror import Mirror
from starloom.cluster.kubernetes.observer import Observer
from starloom.cluster.kubernetes.pods import WARM_GROUP, Pod
from starloom.cluster.kubernetes.profile import SiteProfile
from starloom.cluster.kubernetes.warm import WarmPods
from starloom.cluster.room import Room
from starloom.cluster.state import Cluster, Node, Placement
from starloom.errors import (
    ConflictError,
    ForbiddenError,
    NotFoundError,
    SpecError,
    StarloomError,
    UnavailableError,
)
from starloom.spec.access import Credentials
from starloom.spec.pods import Ticket
from starloom.spec.resources import CPU, Layout, Resources
from starloom.spec.work import Assignment

#: Under Kueue, where no node of a type is there to be asked.
_GPUS_A_NODE = 8
_LAST_SECONDS = 2


class KubernetesBackend:
    def __init__(self, api: Api, site: SiteProfile) -> None:
        self._api, self._site = api, site
        self.is_admitted_elsewhere = bool(site.kueue_queue)
        self._mirror = Mirror(api, site)
        self._warm = WarmPods(api, site, self._mirror)
        self._observers: dict[str, Observer] = {}

    def close(self) -> None:
        self._mirror.close()

    def survey(self) -> Cluster:
        if trouble := self._mirror.trouble:
            raise UnavailableError(trouble)
        return Cluster(self._mirror.nodes(time.time()), pools=self._warm.pools())

    def check_reach(self, space: str, paths: Collection[str]) -> None:
        volumes = [volume.path for volume in self._site.volumes_of(space)]
        for path in sorted(paths):
            if not any(map(PurePosixPath(path).is_relative_to, volumes)):
                raise SpecError(
                    f"Pods cannot reach {path}. Put it in a store, or have an administrator add its volume."
                )

    def settle(self, resources: Resources) -> Resources:
        if not resources.gpu:
            return resources
        if resources.gdr == "required" and not self._site.rdma:
            raise SpecError('resources.gdr: this is "required", and the site profile has no `rdma`.')
        nodes = self.survey().nodes
        if resources.gpu is True:
            if len(types := sorted({kind for node in nodes for kind in node.kinds} - {CPU})) != 1:
                raise SpecError(
                    f"resources.gpu: name a type. The cluster has {', '.join(types) or 'no GPUs'}."
                )
            resources = resources.model_copy(update={"gpu": types[0]})
        if resources.gdr == "preferred" and not self._has_rdma_for(resources, nodes):
            return resources.model_copy(update={"gdr": "off"})
        return resources

    def request(self, resources: Resources, *, is_background: bool) -> Request:
        image = objects.image_of(self._site, resources) if self._could_be_warm(resources) else None
        shape = objects.shape_of(self._site, resources)
        return Request(shape, resources.min_workers or resources.workers, resources.workers, image)

    def lay_out(self, resources: Resources, placement: Placement) -> Layout:
        """GPUs on one node share a pod, within which NCCL can use NVLink. Other workers have one each."""
        if not placement:
            sizes = [node.capacity.gpus for node in self._mirror.nodes(0) if resources.gpu in node.kinds]
            placement, shares = {"": resources.workers}, [resources.workers, min(sizes, default=_GPUS_A_NODE)]
        else:
            shares = list(placement.values())
        workers = sum(placement.values())
        pods = workers // math.gcd(*shares) if resources.gpu else workers
        return Layout(
            workers=workers, pods=pods, placement=placement, image=objects.image_of(self._site, resources)
        )

    def start(self, attempt: Handle, assignment: Assignment, credentials: Credentials) -> None:
        if (observer := self._observer(attempt)).was_started_here:
            return
        observer.was_started_here = True
        site, layout, resources = self._site, attempt.layout, assignment.resources
        # By what was asked for and not by the node's cores, so that results repeat on any node.
        threads = resources.threads or max(1, objects.shape_of(site, resources).need.millicores // 1000)
        resources = resources.model_copy(update={"threads": threads})
        attempt.channel.assignment.write(assignment.model_copy(update={"resources": resources}))
        if credentials.links:
            self.renew(attempt, credentials)
        name, namespace = objects.name_of(attempt.name), site.namespace_of(attempt.space)
        ticket = Ticket(
            version=__version__,
            folder=attempt.channel.folder,
            key=SecretStr(attempt.channel.key.decode()),
            credentials=credentials.model_copy(update={"links": {}}),
            has_links=bool(credentials.links),
            pods=layout.pods,
            host=f"{name}-0.{name}",
            stop_timeout=site.stop_timeout,
        )
        self._prepare(attempt.space)
        try:
            if self._could_be_warm(resources) and self._warm.claim(attempt, ticket):
                return
        except (NotFoundError, ConflictError) as error:
            raise UnavailableError(f"A warm pod was gone. {error}") from None
        # The Job comes first and owns the rest, so that whatever is left over is found by it.
        job = self._api.create(
            "jobs", namespace, objects.job(site, attempt.name, attempt.space, resources, layout.pods)
        )
        self._mirror.jobs.put(job := job or self._api.call("GET", "jobs", namespace, name))
        self._api.create("networkpolicies", namespace, objects.own_ports(attempt.name, job))
        self._api.create("services", namespace, objects.service(attempt.name, job))
        self._api.create("secrets", namespace, objects.secret(ticket, job))

    def observe(self, attempt: Handle, cursor: Cursor) -> Observation | None:
        observer = self._observer(attempt)
        seen = observer.observe(cursor)
        if seen is None or seen.outcome or observer.is_stopping or self._mirror.trouble:
            return seen
        try:
            if len(pods := observer.pods()) == attempt.layout.pods and observer.was_started_here:
                self._open_gates(attempt.layout, pods)
            for index, pod in pods.items():
                if pod.is_warm and index not in observer.reports:
                    self._warm.nudge(pod)  # the kubelet may have looked before it had the Secret
        except StarloomError as error:
            return replace(seen, delay=str(error))
        return seen

    def stop(self, attempt: Handle) -> None:
        (observer := self._observer(attempt)).is_stopping = True
        if not self._mirror.trouble and not all(pod.is_leaving for pod in observer.pods().values()):
            with suppress(UnavailableError):
                selector = f"{objects.ATTEMPT}={attempt.name}"
                self._api.delete("pods", self._site.namespace_of(attempt.space), labelSelector=selector)

    def renew(self, attempt: Handle, credentials: Credentials) -> None:
        attempt.channel.links.write(credentials.links)

    def release(self, attempt: Handle) -> None:
        self._observers.pop(attempt.name, None)
        if not self._mirror.trouble:
            self._reap(attempt.name)
        attempt.channel.remove()

    def tidy(self, active: Collection[str], pools: Mapping[tuple[str, str], Placement]) -> None:
        if self._mirror.trouble:
            return
        found = {*self._mirror.jobs.groups(), *self._mirror.pods.groups()}
        for name in found.difference(active, [WARM_GROUP]):
            self._reap(name)
        self._warm.keep(pools)

    def _has_rdma_for(self, resources: Resources, nodes: Sequence[Node]) -> bool:
        """Not if devices are too few for it, or would have it spread when one node could hold it."""
        if self.is_admitted_elsewhere:
            return True  # its nodes may not exist yet
        most = Room.at_best(nodes).total(objects.shape_of(self._site, resources))
        if most < (resources.min_workers or resources.workers):
            return False
        holders = [
            node.capacity
            for node in nodes
            if resources.gpu in node.kinds and node.capacity.gpus >= resources.workers
        ]
        return all(capacity.rdma >= resources.workers for capacity in holders)

    def _could_be_warm(self, resources: Resources) -> bool:
        return not (resources.gpu or resources.cpus or resources.memory or self.is_admitted_elsewhere)

    def _observer(self, attempt: Handle) -> Observer:
        if attempt.name not in self._observers:
            self._observers[attempt.name] = Observer(self._api, self._site, self._mirror, attempt)
        return self._observers[attempt.name]

    def _prepare(self, space: str) -> None:
        """Each time, because an administrator may have deleted any of it."""
        site, namespace = self._site, self._site.namespace_of(space)
        self._api.create("namespaces", "", objects.namespace(site, space))
        if site.identity:
            self._api.create("rolebindings", namespace, objects.role_binding(site))
        # A new binding takes a moment to count.
        tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(ForbiddenError),
            wait=tenacity.wait_fixed(0.1),
            stop=tenacity.stop_after_delay(3),
            reraise=True,
        )(self._api.create, "networkpolicies", namespace, objects.closed_ports(site))

    def _open_gates(self, layout: Layout, pods: dict[int, Pod]) -> None:
        nodes = [node for node, workers in layout.placement.items() for _ in range(workers)]
        for index, pod in pods.items():
            if pod.is_gated and not pod.is_leaving:
                spec = objects.on_node(nodes[index * layout.workers // layout.pods])
                gates = pod.found["spec"]["schedulingGates"]
                spec["schedulingGates"] = [gate for gate in gates if gate["name"] != objects.GATE]
                opened = self._api.call("PATCH", "pods", pod.namespace, pod.name, {"spec": spec})
                self._mirror.pods.put(opened)

    def _reap(self, attempt: str) -> None:
        for job in self._mirror.jobs.group(attempt):
            self._api.delete("jobs", job["namespace"], objects.name_of(attempt))
        for pod in self._mirror.pods.group(attempt):
            # No kubelet will ever confirm the end of a pod on a lost node. Others have no more to save.
            grace = 0 if self._mirror.is_lost(pod.node) else _LAST_SECONDS
            if not pod.is_gone and pod.found["metadata"].get("deletionGracePeriodSeconds", math.inf) > grace:
                self._api.delete("pods", pod.namespace, pod.name, gracePeriodSeconds=grace)
