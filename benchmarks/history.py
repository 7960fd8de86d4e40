"""A catalog with a long made-up history, for timing lists and pages."""

import random
from datetime import timedelta

import numpy as np
from sqlalchemy import insert

from starloom.server import scalars, snapshots, tables
from starloom.server.catalog import Catalog
from starloom.server.tables import now
from starloom.spec.api import TaskOwner
from starloom.spec.events import MAX_POINTS, Point
from starloom.spec.loading import load_spec
from starloom.spec.resources import Layout
from starloom.spec.snapshot import File
from starloom.spec.work import Failure, Result, Train

SPACES = ("default", "ads", "video", "search")
SCALARS = ("train/loss", "train/auc", "train/samples_per_second", "validation/auc")
#: The history grows, and the queue does not.
QUEUED = 100
#: The job with a fifth of all points and the longest log. Every tenth job is a step of "hourly".
LONGEST = 10

_END, _SPECS = now(), {}


def fill(catalog: Catalog, airflow: str, jobs: int, points: int) -> None:
    with catalog.transaction() as session:
        session.add_all(tables.Space(name=name, store_id=1) for name in SPACES[1:])
        session.add_all(tables.User(name=name, is_admin=False) for name in ("member", "other"))
        session.flush()
        session.add_all(
            tables.Member(space=space, user=user, role="member")
            for space in SPACES
            for user in ("member", "other")
        )
        session.add_all(tables.Quota(space=space, kind="slot", amount=0) for space in SPACES)
        samples = snapshots.add(session, "default", "member", [File(url="/a.csv", size=1, version="1")])
        rows: dict[type, list[dict]] = {}
        for table, row in _datasets(jobs // 100):
            rows.setdefault(table, []).append(row)
        chance = random.Random(0)
        for number in range(1, jobs + 1):
            for table, row in _job(number, jobs, airflow, samples, chance):
                rows.setdefault(table, []).append(row)
        for table, some in rows.items():
            session.execute(insert(table), some, execution_options={"render_nulls": True})
        others = range(LONGEST + 1, jobs, 20)
        for job, count in {
            LONGEST: points // 5,
            **dict.fromkeys(others, points * 4 // 5 // len(others)),
        }.items():
            values = (1 + np.random.default_rng(job).normal(0, 0.05, count // 4)) / np.log(
                3 + np.arange(count // 4)
            )
            course = [Point(step, 1.8e9 + step, value) for step, value in enumerate(values.tolist())]
            for start in range(0, len(course), MAX_POINTS):
                scalars.append(session, job, 1, dict.fromkeys(SCALARS, course[start : start + MAX_POINTS]))
        text = "".join(f"[{rank}] {'word ' * 15}\n" for rank in (*range(15), 0))  # the last worker is silent
        pieces = [
            {"job_id": LONGEST, "attempt": 1, "start": n * len(text), "text": text} for n in range(jobs // 8)
        ]
        session.execute(insert(tables.LogPiece), pieces)


def _datasets(count: int):
    for number in range(count):
        yield tables.Dataset, {"name": f"set-{number}", "owner": "member"}
        for version in range(1, 1 + (count if number == 0 else 3)):
            files = {
                "files": {"a": File(url="/a.csv", size=1, version="1")},
                "count": 1,
                "size": 1,
                "description": "",
            }
            yield tables.DatasetVersion, {"name": f"set-{number}", "number": version, **files}
        yield tables.Grant, {"dataset": f"set-{number}", "user": "other", "decision": "approved"}


def _job(number: int, jobs: int, airflow: str, samples: str, chance: random.Random):
    is_hourly, models = number % 10 == 0, jobs // 50
    name, place = (
        ("hourly", number // 10) if is_hourly else (f"model-{number % models}", number // models + 1)
    )
    space = "default" if is_hourly else SPACES[number % models % 4]
    at, is_queued = _END - timedelta(minutes=6 * (jobs - number)), number > jobs - QUEUED
    state = (
        "queued"
        if is_queued
        else "succeeded"
        if is_hourly or place == 1 or chance.random() < 0.8
        else "failed"
    )
    features = {"categorical": [f"id{n}" for n in range(26)], "numeric": [f"n{n}" for n in range(13)]}
    given = {"name": name, "data": {"label": "y"}, "features": features, "resources": {"priority": "high"}}
    spec = _SPECS.get(name) or _SPECS.setdefault(name, load_spec(given).spec)
    task = {
        "airflow": airflow,
        "dag_id": name,
        "run_id": f"run-{number}",
        "task_id": "train",
        "map_index": -1,
    }
    metrics = {
        "auc": chance.gauss(0.75, 0.003),
        "logloss": chance.gauss(0.45, 0.003),
        "calibration": chance.gauss(1, 0.01),
    }
    failure = Failure(cause="input", message="The loss is NaN at step 7.") if state == "failed" else None
    dataset, user = (
        "set-0" if is_hourly else f"set-{number % (jobs // 100)}",
        "member" if space == "default" else "other",
    )
    yield (
        tables.Job,
        {
            "id": number,
            "key": str(number),
            "space": space,
            "store_id": 1,
            "kind": "train",
            "subject": name,
            "code": {},
            "work": Train(spec=spec, samples=samples, data_end=at),
            "resources": spec.resources,
            "user": user,
            "owner": TaskOwner(**task, try_number=1, max_tries=0),
            **task,
            "datasets": [f"{dataset}@1"],
            "state": state,
            "created": at,
            "ended": None if is_queued else at + timedelta(minutes=4),
            "failure": failure,
            "result": Result(samples=10**6, metrics=metrics) if state == "succeeded" else None,
        },
    )
    yield tables.Reading, {"dataset": dataset, "job_id": number}
    if is_queued:
        return
    yield (
        tables.AuditEntry,
        {"user": user, "action": "mount", "dataset": dataset, "detail": f"for job {number}"},
    )
    ran = {
        "started": at,
        "ended": at + timedelta(minutes=4),
        "layout": Layout(workers=16, placement={"local": 1}),
    }
    yield tables.Attempt, {"job_id": number, "number": 1, "failure": failure, **ran}
    if state == "succeeded":
        yield tables.CheckpointRow, {"id": number, "job_id": number, "path": "a/b/c", "identity": str(number)}
        made = {
            "job_id": number,
            "checkpoint_id": number,
            "samples": 10**6,
            "metrics": metrics,
            "datasets": [f"{dataset}@1"],
        }
        times = dict.fromkeys(("created", "as_of", "published"), at)
        origin = "interval" if is_hourly else "offline"
        yield (
            tables.Version,
            {"id": number, "space": space, "name": name, "number": place, "origin": origin, **made, **times},
        )
    if is_hourly:
        start = at - timedelta(hours=1) if place > 1 else None
        link = {"start": start, "end": at, "kind": "trained" if start else "base", "version_id": number}
        yield tables.Link, {"space": space, "name": name, **link}
