"""The list of jobs, a job's page, and the tab of a task."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, get_args

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import PlainTextResponse
from pydantic import BeforeValidator

from starloom.client import Client
from starloom.errors import ForbiddenError
from starloom.job import media_type_of
from starloom.operators.links import airflow_url
from starloom.plugins.charts import charts_of
from starloom.plugins.rendering import ROWS, every, page, spreadsheet
from starloom.plugins.visitors import Visitor
from starloom.spec.api import AttemptView, JobState, JobView
from starloom.spec.work import Standing, Work

router = APIRouter()

_KINDS = [kind.model_fields["kind"].default for kind in get_args(get_args(Work)[0])]
_STREAMS = [kind.model_fields["kind"].default for kind in get_args(Standing)]
_TABLES_SHOWN, _SCALARS_SHOWN = 6, 24

Rank = Annotated[int | None, BeforeValidator(lambda given: given or None), Query()]


@dataclass
class _Filters:
    """An empty one holds for every job."""

    space: str = ""
    state: JobState | Literal["", "active"] = ""
    kind: str = ""
    user: str = ""
    model: str = ""
    dataset: str = ""
    dag_id: str = ""

    def reader(self, client: Client) -> Any:
        given: dict[str, Any] = {name: value.strip() for name, value in asdict(self).items() if value.strip()}
        if self.state == "active":
            given |= {"state": None, "active": True}
        space = given.pop("space", None)
        return partial(client.within(space).jobs, everywhere=not space, **given)


Filters = Annotated[_Filters, Depends()]


@router.get("/jobs")
def list_jobs(client: Visitor, filters: Filters, cursor: str | None = None) -> Response:
    found = filters.reader(client)(limit=ROWS, cursor=cursor)
    choices = {"states": ["active", *get_args(JobState)], "kinds": _KINDS}
    return page("jobs", me=client.users.me(), jobs=found, filters=asdict(filters), cursor=cursor, **choices)


@router.get("/jobs.csv")
def export_jobs(client: Visitor, filters: Filters) -> Response:
    plain = [
        "id",
        "space",
        "user",
        "kind",
        "subject",
        "model",
        "state",
        "workers",
        "priority",
        "created",
        "ended",
    ]
    rows = (
        [
            *(getattr(job, name) for name in plain),
            len(job.attempts),
            str(job.owner),
            job.failure.message if job.failure else job.reason,
        ]
        for job in every(filters.reader(client))
    )
    return spreadsheet("jobs", [*plain, "attempts", "owner", "reason"], rows)


@router.get("/task")
def show_task(
    client: Visitor, dag_id: str, run_id: str, task_id: str, map_index: str = "", rank: Rank = None
) -> Response:
    """Airflow leaves its placeholder as the index of a task that is not mapped."""
    find = partial(client.jobs, everywhere=True, airflow=airflow_url(), dag_id=dag_id, task_id=task_id)
    found: list[JobView] = find(
        run_id=run_id, map_index=int(map_index) if map_index.isdecimal() else -1, limit=10
    )
    # A stream's job outlives each run.
    found = found or [job for job in find(limit=1) if job.kind in _STREAMS]
    if not found:
        return page("no_job", in_tab=True)
    return _job_page(client, found[0], rank, in_tab=True, earlier=found[1:])


@router.get("/jobs/{job_id}")
def show_job(client: Visitor, job_id: int, rank: Rank = None) -> Response:
    return _job_page(client, client.job(job_id), rank, earlier=[])


@router.get("/jobs/{job_id}/charts")
def show_all_charts(client: Visitor, job_id: int) -> Response:
    charts = charts_of(client.outputs.scalars(job_id))
    return page("charts", me=client.users.me(), job=client.job(job_id), charts=charts)


@router.post("/jobs/{job_id}/cancel")
def cancel_job(client: Visitor, job_id: int) -> dict[str, str]:
    job = client.cancel(job_id)
    return {
        "message": f"Job {job.id} is stopping." if job.is_active else f"Job {job.id} has ended: {job.state}."
    }


@router.get("/jobs/{job_id}/log.txt")
def export_log(client: Visitor, job_id: int) -> Response:
    disposition = {"Content-Disposition": f"attachment; filename=job-{job_id}.log"}
    return PlainTextResponse("".join(f"{line}\n" for line in client.log(job_id).lines), headers=disposition)


@router.get("/jobs/{job_id}/points.csv")
def export_points(client: Visitor, job_id: int, name: str) -> Response:
    points = every(partial(client.outputs.points, job_id, name))
    rows = ((point.attempt, point.step, point.at, point.value) for point in points)
    return spreadsheet(f"job-{job_id}-{name}", ["attempt", "step", "time", name], rows)


@router.get("/jobs/{job_id}/table.csv")
def export_table(client: Visitor, job_id: int, name: str) -> Response:
    table = client.outputs.table(job_id, name)
    return spreadsheet(f"job-{job_id}-{name}", table.columns, table.rows)


@router.get("/jobs/{job_id}/image")
def show_image(client: Visitor, job_id: int, name: str) -> Response:
    content = client.outputs.image(job_id, name)
    return Response(content, media_type=media_type_of(content))


def _job_page(client: Client, job: JobView, rank: int | None, **more: Any) -> Response:
    words: dict[str, Any] = {"lines": None, "exhibits": [], "tables": {}}
    with suppress(ForbiddenError):
        words["lines"] = client.outputs.last_lines(job.id, rank=rank)
        words["exhibits"] = exhibits = client.outputs.exhibits(job.id)
        tables = [exhibit.name for exhibit in exhibits if exhibit.kind == "table"]
        words["tables"] = {name: client.outputs.table(job.id, name) for name in tables[:_TABLES_SHOWN]}
    scalars = client.outputs.scalars(job.id, limit=_SCALARS_SHOWN)
    shown = {
        "charts": charts_of(scalars),
        "has_more": scalars.next,
        "timeline": _timeline(job),
        "ending_of": _ending_of,
        "rank": rank,
    }
    return page("job", me=client.users.me(), job=job, **shown, **words, **more)


class _Stretch(NamedTuple):
    state: str
    start: datetime
    end: datetime
    #: In percent of the job's life.
    left: float
    width: float
    attempt: int | None


def _timeline(job: JobView) -> list[_Stretch]:
    last = job.ended or datetime.now(UTC)
    life = max((last - job.created).total_seconds(), 0.001)

    def stretch(state: str, start: datetime, end: datetime, attempt: int | None = None) -> _Stretch:
        left, width = (100 * span.total_seconds() / life for span in (start - job.created, end - start))
        return _Stretch(state, start, end, round(left, 2), round(max(width, 0.2), 2), attempt)

    found, reached = [], job.created
    for attempt in job.attempts:
        found.append(stretch("queued", reached, attempt.started))
        reached = attempt.ended or last
        found.append(stretch(_ending_of(attempt), attempt.started, reached, attempt.number))
    return found if job.attempts and job.state != "queued" else [*found, stretch("queued", reached, last)]


def _ending_of(attempt: AttemptView) -> str:
    if attempt.failure is None:
        return "succeeded" if attempt.ended else "running"
    return {"stopped": "stopped", "preempted": "preempted", "node": "preempted"}.get(
        attempt.failure.cause, "failed"
    )
