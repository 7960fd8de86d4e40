"""The same jobs on 100 made-up nodes, placed by our planner and by plain kube-scheduler."""

import math
import os
import random
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean

from starloom.cluster.kubernetes.api import Api
from starloom.cluster.trace import TraceJob
from starloom.server import jobs as catalog_jobs
from starloom.spec.work import Failure
from tests.support import fake_nodes
from tests.support.fake_nodes import GPU, GPUS, NODES, NODES_A_SWITCH, FakeCluster, switch_of, workers_in
from tests.support.processes import eventually
from tests.testbed.kubernetes import ControlPlane

ROUNDS, LOAD, TURNOVER = 8, 0.85, 1 / 3
#: The GPUs of the jobs that arrive in a round, and the jobs that end before it, by their number.
Round = tuple[dict[int, int], list[int]]


def rounds_of(trace: Sequence[TraceJob]) -> list[Round]:
    """A cluster holds each job for as long as it runs, so sizes are drawn in proportion to that."""
    draw, held, rounds, number = random.Random(0), {}, [], 0
    sizes = iter(draw.choices([job.gpus for job in trace], [job.duration_s for job in trace], k=10_000))
    for _ in range(ROUNDS):
        ending, arriving = draw.sample(sorted(held), round(len(held) * TURNOVER)), {}
        held = {id_: gpus for id_, gpus in held.items() if id_ not in ending}
        while sum(held.values()) < LOAD * NODES * GPUS:
            number += 1
            held[number] = arriving[number] = next(sizes)
        rounds.append((arriving, ending))
    return rounds


class Ours:
    def __init__(self, api: Api, folder: Path) -> None:
        os.environ["STARLOOM_HOME"] = str(folder)
        self._cluster = FakeCluster(api, folder)
        self.selector, self.close, self.tick = (
            self._cluster.selector,
            self._cluster.close,
            self._cluster.controller.tick,
        )

    def submit(self, number: int, gpus: int) -> None:
        assert self._cluster.submit(str(number), resources={"gpu": True, "workers": gpus}) == number

    def end(self, number: int) -> None:
        with self._cluster.catalog.transaction() as session:
            catalog_jobs.stop(
                catalog_jobs.find(session, number), Failure(cause="cancel", message="It is done.")
            )


class Plain:
    """An Indexed Job whose pods each ask for up to `pod_gpus`, with our cores and memory for each GPU."""

    selector = "plain"

    def __init__(self, api: Api, pod_gpus: int) -> None:
        self._api, self._pod_gpus = api, pod_gpus

    def submit(self, number: int, gpus: int) -> None:
        each = min(gpus, self._pod_gpus)
        resources = {
            "limits": {GPU: str(each)},
            "requests": {"cpu": str(8 * each), "memory": f"{64 * each}Gi"},
        }
        pod = {
            "restartPolicy": "Never",
            "containers": [{"name": "worker", "image": "gpu", "resources": resources}],
        }
        spec = {"completionMode": "Indexed", "completions": gpus // each, "parallelism": gpus // each}
        spec["template"] = {"metadata": {"labels": {"plain": ""}}, "spec": pod}
        self._api.create("jobs", "default", {"metadata": {"name": f"job-{number}"}, "spec": spec})

    def end(self, number: int) -> None:
        self._api.delete("jobs", "default", f"job-{number}")

    def tick(self) -> None:
        pass

    def close(self) -> None:
        self._api.delete("jobs", "default")
        eventually(
            lambda: (
                self._api.delete("pods", "default", gracePeriodSeconds=0)
                or not fake_nodes.pods_of(self._api, "plain")
            )
        )


def settled(api: Api, side: Ours | Plain, held: dict[int, int]) -> dict[int, Counter[str]]:
    """Each job's GPUs by node, once just these jobs have pods and nothing more is being bound."""
    last, since = None, time.monotonic()
    while True:
        side.tick()
        fake_nodes.confirm_deletions(api, side.selector)
        made, bound = Counter(), defaultdict(Counter)
        for pod in fake_nodes.pods_of(api, side.selector):
            made[number := int(pod["metadata"]["name"].split("-")[1])] += workers_in(pod)
            if node := pod["spec"].get("nodeName"):
                bound[number][node] += workers_in(pod)
        if (made, bound) != last:
            last, since = (made, bound), time.monotonic()
        # kube-scheduler tries a pod again after at most 10 s.
        is_whole = {number: nodes.total() for number, nodes in bound.items()} == held
        if made == held and (is_whole or time.monotonic() - since > 11):
            return bound
        time.sleep(0.3)


def replay(api: Api, side: Ours | Plain, rounds: list[Round]) -> dict[str, float]:
    held, extra, nodes_spanned, stranded, waiting = {}, {}, {}, [], []
    for arriving, ending in rounds:
        for number in ending:
            side.end(number)
            del held[number]
        settled(api, side, held)
        for number, gpus in arriving.items():
            side.submit(number, gpus)
        bound = settled(api, side, held := held | arriving)
        whole = {number: nodes for number, nodes in bound.items() if nodes.total() == held[number]}
        for number, nodes in whole.items():
            if held[number] > 1:
                extra[number] = len(set(map(switch_of, nodes))) - math.ceil(
                    held[number] / GPUS / NODES_A_SWITCH
                )
                nodes_spanned[number] = len(nodes) - math.ceil(held[number] / GPUS)
        taken, working = sum(bound.values(), Counter()), sum(whole.values(), Counter())
        stranded.append(GPUS * len(taken) - working.total())
        waiting.append(sum(held.values()) - working.total())
    return {
        "stranded GPUs": fmean(stranded),
        "GPUs waiting": fmean(waiting),
        "jobs of 2+ GPUs": len(extra),
        "extra switches": sum(extra.values()),
        "extra nodes": sum(nodes_spanned.values()),
    }


def measure(trace: Sequence[TraceJob]) -> dict[str, float]:
    rounds, found = rounds_of(trace), {}
    with tempfile.TemporaryDirectory() as scratch, ControlPlane(Path(scratch, "plane")) as plane:
        fake_nodes.add_nodes(api := plane.api())
        sides: dict[str, Callable[[], Ours | Plain]] = {
            "Starloom": lambda: Ours(api, Path(scratch)),
            "kube, a pod a node": lambda: Plain(api, GPUS),
            "kube, a pod a GPU": lambda: Plain(api, 1),
        }
        for name, make in sides.items():
            with closing(make()) as side:
                found[name] = replay(api, side, rounds)
    print(f"{'':20}", *(f"{column:>16}" for column in found["Starloom"]))
    for name, figures in found.items():
        print(f"{name:20}", *(f"{figure:16.4g}" for figure in figures.values()))
    ours, *theirs = found.values()
    return {
        "stranded_gpus": ours["stranded GPUs"],
        "kube_stranded_gpus": min(side["stranded GPUs"] for side in theirs),
        "extra_switches_vs_kube": _extra_a_job(ours) / min(filter(None, map(_extra_a_job, theirs))),
    }


def _extra_a_job(side: dict[str, float]) -> float:
    return side["extra switches"] / side["jobs of 2+ GPUs"]
