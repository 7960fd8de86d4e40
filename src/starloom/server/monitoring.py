"""The server's Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from starloom.cluster import usage
from starloom.errors import UnavailableError
from starloom.server import jobs
from starloom.server.catalog import Catalog
from starloom.server.people import Caller
from starloom.server.routes.parameters import Who
from starloom.server.scheduling import Scheduler
from starloom.server.tables import Job, now
from starloom.spec.api import ACTIVE_STATES, ClusterView


class Monitor:
    """What this process counts. What the catalog knows is read at each scrape, for the caller's spaces."""

    def __init__(self, catalog: Catalog, scheduler: Scheduler) -> None:
        self._catalog, self._scheduler = catalog, scheduler
        self._own = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Histogram(
            "starloom_request_seconds",
            "Until the answer begins.",
            ["method", "route", "status"],
            registry=own,
        )
        self.passes = Histogram("starloom_controller_pass_seconds", "Of whole passes.", registry=own)
        self.leading = Gauge(
            "starloom_controller_leading", "1 if its last pass ran and succeeded.", registry=own
        )

    def routes(self) -> APIRouter:
        router = APIRouter()

        @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
        def read_metrics(caller: Who) -> Response:
            """For Prometheus, with the token of anyone who is in a space."""
            caller.enter(min(caller.roles, default=None), "viewer")
            text = generate_latest(_Families([*self._own.collect(), *self._read(caller)]))
            return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

        return router

    def _read(self, caller: Caller) -> Iterator[GaugeMetricFamily]:
        with self._catalog.transaction() as session:
            active = jobs.active(session)
            yield from _of_jobs([job for job in active if job.space in caller.roles], caller)
            with suppress(UnavailableError):
                yield from _of_cluster(usage.view(self._scheduler.cluster(session, active), caller.roles))


class _Families(list[Any]):
    def collect(self) -> list[Any]:
        return self


def _of_jobs(active: list[Job], caller: Caller) -> Iterator[GaugeMetricFamily]:
    counts = Counter({(space, state): 0 for space in caller.roles for state in ACTIVE_STATES})
    counts.update((job.space, job.state) for job in active)
    yield _gauge("jobs", "Jobs that have not ended.", ["space", "state"], counts)
    waits = {(space,): 0.0 for space in caller.roles}
    for job in active:
        waits[job.space,] = max(waits[job.space,], (now() - (job.ready or now())).total_seconds())
    yield _gauge("longest_wait_seconds", "Of the jobs that wait for nothing but room.", ["space"], waits)
    running = [(job, now_) for job in active if job.has_workers and (now_ := job.attempts[-1].progress)]
    lags = {(job.space, job.subject, str(job.id)): now_.lag for job, now_ in running if now_.lag is not None}
    yield _gauge("stream_lag_records", "Not yet read.", ["space", "model", "job_id"], lags)


def _of_cluster(cluster: ClusterView) -> Iterator[GaugeMetricFamily]:
    used = {
        (row.space, row.kind, standing): getattr(row, standing)
        for row in cluster.usage
        for standing in ("high", "low", "waiting")
    }
    yield _gauge(
        "usage", "GPUs, cores or slots that are held or waited for.", ["space", "kind", "standing"], used
    )
    quotas = {(row.space, row.kind): row.quota for row in cluster.usage if row.quota is not None}
    yield _gauge("quota", "What high jobs may hold.", ["space", "kind"], quotas)
    capacity = {(node.kind,): 0.0 for node in cluster.nodes}
    for node in cluster.nodes:
        capacity[node.kind,] += 0 if node.closed else node.capacity - node.others
    yield _gauge("capacity", "Of nodes that take jobs, less what others' pods hold.", ["kind"], capacity)


def _gauge(name: str, meaning: str, labels: list[str], values: dict[Any, Any]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"starloom_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
