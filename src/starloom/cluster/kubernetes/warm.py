"""Warm pods: they have imported what workers need, and wait for a ticket. Each is used once."""

import hashlib
import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from starloom.cluster.backend import Handle
from starloom.cluster.kubernetes import objects
from starloom.cluster.kubernetes.api import Api, Object
from starloom.cluster.kubernetes.mirror import Mirror
from starloom.cluster.kubernetes.pods import WARM_GROUP, Pod
from starloom.cluster.kubernetes.profile import SiteProfile
from starloom.cluster.state import Placement, Pool
from starloom.errors import ConflictError, NotFoundError, StarloomError
from starloom.spec.pods import Ticket
from starloom.spec.resources import Resources

log = logging.getLogger(__name__)

_SPACE, _IMAGE, _NODE = (f"starloom/{name}" for name in ("space", "image", "node"))
#: A pod that has died is replaced only at this age, so that one which cannot live is not made over and over.
_REPLACE_SECONDS = 60


class WarmPods:
    def __init__(self, api: Api, site: SiteProfile, mirror: Mirror) -> None:
        self._api, self._site, self._mirror = api, site, mirror
        self._edition = hashlib.sha256(site.model_dump_json().encode()).hexdigest()[:16]
        #: When a job last ran, by space and image.
        self._used: dict[tuple[str, str], float] = {}
        self._claiming = threading.Lock()

    def pools(self) -> list[Pool]:
        held: dict[tuple[str, str], Counter[str]] = {}
        for pod in self._idle():
            self._used.setdefault(_pool_of(pod), pod.created)  # by a server before this one
            held.setdefault(_pool_of(pod), Counter())[pod.annotations[_NODE]] += 1
        shape = objects.shape_of(self._site, Resources())
        return [
            Pool(*key, shape, self._site.warm_pods, dict(held.get(key, {})))
            for key, used in sorted(self._used.items())
            if time.time() - used < self._site.warm_for
        ]

    def keep(self, pools: Mapping[tuple[str, str], Placement]) -> None:
        lacking = Counter(
            {(*key, node): n for key, placement in pools.items() for node, n in placement.items()}
        )
        for pod in sorted(self._idle(), key=lambda pod: pod.created):
            place = *_pool_of(pod), pod.annotations[_NODE]
            is_dead = pod.has_ended and time.time() - pod.created > _REPLACE_SECONDS
            if (
                lacking[place]
                and not is_dead
                and pod.found["metadata"]["labels"][objects.WARM] == self._edition
            ):
                lacking[place] -= 1
            else:
                with suppress(NotFoundError):
                    self._mirror.pods.put(self._api.call("DELETE", "pods", pod.namespace, pod.name))
        for space, image, node in lacking.elements():
            try:
                self._create(space, image, node)
            except StarloomError as error:
                log.warning('Space "%s" has no warm pods until its next job: %s', space, error)
                self._used.pop((space, image), None)

    def claim(self, attempt: Handle, ticket: Ticket) -> bool:
        """Give an attempt to warm pods, if there are enough on its nodes. If not, there will be next time."""
        assert attempt.layout.image
        self._used[attempt.space, attempt.layout.image] = time.time()
        with self._claiming:
            wanted, pods = Counter(attempt.layout.placement), []
            for pod in sorted(self._idle(), key=lambda pod: pod.created):
                is_fit = (
                    _pool_of(pod) == (attempt.space, attempt.layout.image) and pod.is_running and pod.address
                )
                if is_fit and wanted[node := pod.annotations[_NODE]]:
                    wanted[node] -= 1
                    pods.append(pod)
            if wanted.total():
                return False
            for index, pod in enumerate(pods):
                self._mark(
                    pod,
                    {"labels": {objects.ATTEMPT: attempt.name}, "annotations": {objects.INDEX: str(index)}},
                )
        self._api.create("networkpolicies", pods[0].namespace, objects.own_ports(attempt.name, pods[0].found))
        for index, pod in enumerate(pods):
            own = ticket.model_copy(update={"index": index, "host": pods[0].address})
            if self._api.create("secrets", pod.namespace, objects.secret(own, pod.found)) is None:
                raise ConflictError(f"Pod {pod.name} has been given to another attempt.")
            self.nudge(pod)
        return True

    def nudge(self, pod: Pod) -> None:
        with suppress(NotFoundError):
            self._mark(pod, {"annotations": {objects.NUDGE: secrets.token_hex(4)}})

    def _mark(self, pod: Pod, metadata: Object) -> None:
        self._mirror.pods.put(
            self._api.call("PATCH", "pods", pod.namespace, pod.name, {"metadata": metadata})
        )

    def _idle(self) -> list[Pod]:
        return [
            pod
            for pod in self._mirror.pods.group(WARM_GROUP)
            if not pod.is_leaving and _NODE in pod.annotations
        ]

    def _create(self, space: str, image: str, node: str) -> None:
        name, site = f"warm-{secrets.token_hex(5)}", self._site
        pod = objects.pod(site, space, Resources(image=image), 1, {"secretName": name, "optional": True})
        pod["spec"] |= objects.on_node(node)
        pod["metadata"] = {
            "name": name,
            "labels": {objects.INSTALL: site.install, objects.WARM: self._edition},
            "annotations": {_SPACE: space, _IMAGE: image, _NODE: node},
        }
        self._mirror.pods.put(self._api.call("POST", "pods", site.namespace_of(space), body=pod))


def _pool_of(pod: Pod) -> tuple[str, str]:
    return pod.annotations[_SPACE], pod.annotations[_IMAGE]
