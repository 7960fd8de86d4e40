"""What `starloom serve` tells Prometheus."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, Summary
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from starloom.serving.following import Follower

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Monitor(Collector):
    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("starloom_requests", "Requests to score.", ["status"], registry=registry)
        self.seconds = Histogram(
            "starloom_request_seconds", "Time to answer.", buckets=_BUCKETS, registry=registry
        )
        self.candidates = Counter("starloom_candidates", "Candidates scored.", registry=registry)
        self.batches = Summary("starloom_batch_requests", "Requests scored together.", registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        follower, predictor = self._follower, self._follower.predictor
        release = predictor.release
        yield InfoMetricFamily("starloom_model", "What is served.", {"model": release.model})
        yield GaugeMetricFamily("starloom_model_revision", "Its revision.", release.revision)
        yield GaugeMetricFamily("starloom_model_rows", "Embedding rows in memory.", predictor.rows)
        unconfirmed = time.time() - follower.confirmed if release.url else 0
        yield GaugeMetricFamily(
            "starloom_unconfirmed_seconds", "Time since it was known to be the latest.", unconfirmed
        )
        absent = CounterMetricFamily(
            "starloom_absent_inputs", "Requests that did not name an input.", labels=["input"]
        )
        for name, count in list(predictor.absent.items()):
            absent.add_metric([name], count)
        yield absent
