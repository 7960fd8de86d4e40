"""How pages and lists slow down as history grows: `python -m benchmarks.api`."""

import argparse
import json
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from statistics import median

import httpx

from benchmarks import history
from benchmarks.homes import fresh_home
from starloom.cli.local_airflow import LocalAirflow
from starloom.cli.processes import stop_trees
from starloom.client import local_server
from starloom.home import home
from starloom.server.catalog import Catalog
from starloom.spec.api import ACTING_HEADER

JOBS, POINTS, ROUNDS = 100_000, 10_000_000, 21

_JOB = f"jobs/{history.LONGEST}"
#: No job is both this user's and in this space, so each must be looked at.
_RARE = "jobs?space=ads&user=member"
PAGES = [
    *("jobs", _RARE, "jobs?state=failed&kind=export", _JOB, f"{_JOB}?rank=15"),
    f"task?dag_id=hourly&run_id=run-{history.LONGEST}&task_id=train",
    *("models", "models/hourly?space=default", "cluster", "datasets", "datasets/set-0"),
]
LISTS = [
    *(
        "jobs",
        _RARE,
        "jobs?everywhere=true&active=true",
        "jobs?dataset=set-0",
        "jobs?dag_id=hourly",
        "jobs?model=hourly",
    ),
    *(f"{_JOB}/scalars", f"{_JOB}/points?name=train/loss", f"{_JOB}/log/tail"),
    *("models", "versions", "versions?name=hourly", "models/hourly/lineage"),
    *("datasets", "datasets/set-0/versions", "grants", "audit", "cluster", "metrics"),
]


@contextmanager
def serving(jobs: int, points: int) -> Iterator[dict[str, tuple[httpx.Client, str]]]:
    """A server with its controller, and Airflow's API server. Gives each call's client and path."""
    with fresh_home(STARLOOM_WARM_POOL="false"), socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
        airflow = LocalAirflow(home() / "airflow", f"http://127.0.0.1:{port}", viewers=["member"])
        history.fill(Catalog(home()), airflow.url, jobs, points)
        server = local_server.ensure()
        airflow.prepare()
        probe.close()
        process = airflow.start("api-server", "--host", "127.0.0.1", "--port", str(port))
        try:
            pages, token = httpx.Client(base_url=airflow.url, trust_env=False, timeout=60), None
            while token is None and process.poll() is None:
                time.sleep(0.5)
                with suppress(httpx.TransportError):
                    login = {"username": "member", "password": airflow.passwords["member"]}
                    token = pages.post("/auth/token", json=login).json()["access_token"]
            pages.headers["Authorization"] = f"Bearer {token}"
            headers = {"Authorization": f"Bearer {server.token.get_secret_value()}", ACTING_HEADER: "member"}
            api = httpx.Client(base_url=server.url, headers=headers, trust_env=False, timeout=60)
            yield {f"page {path}": (pages, f"/starloom/{path}") for path in PAGES} | {
                f"list {path}": (api, f"/v1/{path}") for path in LISTS
            }
        finally:
            stop_trees([process])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=JOBS)
    jobs = parser.parse_args().jobs
    with ExitStack() as stack:
        sides = [stack.enter_context(serving(size, size * POINTS // JOBS)) for size in (jobs // 10, jobs)]
        times: dict[str, tuple[list[float], ...]] = {name: ([], []) for name in sides[0]}
        for _ in range(ROUNDS):
            for name, both in times.items():
                for side, taken in zip(sides, both, strict=True):
                    (http, path), began = side[name], time.perf_counter()
                    http.get(path).raise_for_status()
                    taken.append(1000 * (time.perf_counter() - began))
    medians = {name: [median(taken) for taken in both] for name, both in times.items()}
    print(f"{'Median ms, with so many jobs':62}{jobs // 10:9,}{jobs:9,}")
    for name, (small, large) in medians.items():
        print(f"{name:62}{small:9.1f}{large:9.1f}{large / small:7.2f}")
    small, large = map(max, zip(*medians.values(), strict=True))
    later = sorted(each for _, taken in times.values() for each in taken[1:])
    figures = {
        "growth_10x": large / small,
        "slowest_ms": large,
        "worst_growth_of_one_call": max(large / small for small, large in medians.values()),
        "p99_ms": later[len(later) * 99 // 100],
    }
    print(json.dumps({name: round(figure, 2) for name, figure in figures.items()}))


if __name__ == "__main__":
    main()
