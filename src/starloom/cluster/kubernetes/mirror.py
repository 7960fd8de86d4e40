"""All that the backend knows of the cluster, kept current by watches."""

import threading
from functools import partial

from starloom.cluster.kubernetes.api import Api, Object
from starloom.cluster.kubernetes.nodes import read_foreign_pod, read_node
from starloom.cluster.kubernetes.objects import ATTEMPT, INSTALL
from starloom.cluster.kubernetes.pods import Pod
from starloom.cluster.kubernetes.profile import SiteProfile
from starloom.cluster.kubernetes.watch import Watch
from starloom.cluster.state import Node


class Mirror:
    def __init__(self, api: Api, site: SiteProfile) -> None:
        self._site, self._closed = site, threading.Event()
        ours = f"{INSTALL}={site.install}"
        #: By attempt. A deleted pod takes its status along, so the last one seen is kept.
        self.pods = Watch(api, "pods", Pod.read, self._closed, when_gone=Pod.gone, labelSelector=ours)
        self.jobs = Watch(api, "jobs", _read_job, self._closed, labelSelector=ours)
        self._nodes = Watch(api, "nodes", partial(read_node, site), self._closed)
        self._foreign = Watch(
            api,
            "pods",
            partial(read_foreign_pod, site),
            self._closed,
            labelSelector=f"{INSTALL}!={site.install}",
            fieldSelector="spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed",
        )

    def close(self) -> None:
        self._closed.set()

    @property
    def trouble(self) -> str | None:
        """Why it may be out of date."""
        return self.pods.trouble or self.jobs.trouble or self._nodes.trouble or self._foreign.trouble

    def nodes(self, now: float) -> list[Node]:
        taken, states = self._foreign.groups(), sorted(self._nodes.groups().items())
        return [state.at(now, self._site, taken.get(name, ())) for name, (*_, state) in states]

    def is_lost(self, node: str | None) -> bool:
        return bool(node and not any(state.is_ready for state in self._nodes.group(node)))


def _read_job(found: Object) -> tuple[str, Object]:
    kept = {"namespace": found["metadata"]["namespace"], "suspend": found["spec"].get("suspend")}
    return found["metadata"]["labels"].get(ATTEMPT, ""), found["status"] | kept
