"""Routes for what a job says and shows: its log, scalars, tables and images."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import APIRouter, Query, Response
from sqlalchemy import select
from sqlalchemy.orm import Session

from starloom.errors import ForbiddenError, NotFoundError
from starloom.job import media_type_of
from starloom.server import jobs, logs, scalars
from starloom.server.catalog import Catalog
from starloom.server.people import Caller
from starloom.server.routes.paging import Paging, each
from starloom.server.routes.parameters import JobId, Who
from starloom.server.tables import ExhibitRow, Job, PointRow, Scalar
from starloom.spec.api import LogPage, Page
from starloom.spec.events import ExhibitView, PointView, ScalarView, Table

_IMAGE = {
    "content": {
        kind: {"schema": {"type": "string", "format": "binary"}} for kind in ("image/png", "image/jpeg")
    }
}


def routes(catalog: Catalog) -> APIRouter:
    router = APIRouter(prefix="/jobs/{job_id}")

    @contextmanager
    def opened(caller: Caller, job_id: int, *, words: str = "") -> Iterator[tuple[Session, Job]]:
        """`words` names a part that may quote rows."""
        with catalog.transaction() as session:
            job = jobs.find_as(session, caller, job_id, "viewer")
            if words and not jobs.may_see_words(session, caller, job):
                raise ForbiddenError(f"{words} of job {job_id} {jobs.WITHHELD}")
            yield session, job

    def content_of(caller: Caller, job_id: int, name: str, kind: str) -> bytes:
        with opened(caller, job_id, words=f"This {kind}") as (session, _):
            if (found := session.get(ExhibitRow, (job_id, name))) is None or found.kind != kind:
                raise NotFoundError(f'Job {job_id} has no {kind} "{name}".')
            return found.content

    @router.get("/log")
    def read_log(
        caller: Who, job_id: JobId, cursor: Annotated[str, Query(pattern=r"^[0-9]{1,9}-[0-9]{1,15}$")] = "0-0"
    ) -> LogPage:
        """Each line starts with its worker's rank, in brackets."""
        with opened(caller, job_id, words="The log") as (session, job):
            return logs.read(session, job, cursor)

    @router.get("/log/tail")
    def read_last_lines(
        caller: Who,
        job_id: JobId,
        lines: Annotated[int, Query(ge=1, le=10_000)] = 200,
        rank: Annotated[int | None, Query(ge=0, lt=2**31)] = None,
    ) -> list[str]:
        with opened(caller, job_id, words="The log") as (session, job):
            return logs.tail(session, job, lines, rank)

    @router.get("/scalars")
    def list_scalars(caller: Who, job_id: JobId, paging: Paging) -> Page[ScalarView]:
        """Each is summed up for a chart."""
        with opened(caller, job_id) as (session, _):
            view = each(lambda scalar: scalars.view(session, scalar))
            return paging.of(session, select(Scalar).filter_by(job_id=job_id), view, Scalar.id)

    @router.get("/points")
    def list_points(caller: Who, job_id: JobId, name: str, paging: Paging) -> Page[PointView]:
        """All of one scalar's, as they came. Steps that a later attempt took again are there twice."""
        with opened(caller, job_id) as (session, job):
            query = select(PointRow).filter_by(scalar_id=scalars.find(session, job, name).id, level=0)
            view = each(lambda row: PointView(attempt=row.attempt, step=row.step, at=row.at, value=row.mean))
            return paging.of(session, query, view, PointRow.number)

    @router.get("/exhibits")
    def list_exhibits(caller: Who, job_id: JobId, paging: Paging) -> Page[ExhibitView]:
        """Its tables and images."""
        with opened(caller, job_id, words="Each table and image") as (session, _):
            view = each(lambda row: ExhibitView.model_validate(row, from_attributes=True))
            return paging.of(session, select(ExhibitRow).filter_by(job_id=job_id), view, ExhibitRow.name)

    @router.get("/table", response_model=Table)
    def show_table(caller: Who, job_id: JobId, name: str) -> Response:
        return Response(content_of(caller, job_id, name, "table"), media_type="application/json")

    @router.get("/image", response_class=Response, responses={200: _IMAGE})
    def show_image(caller: Who, job_id: JobId, name: str) -> Response:
        content = content_of(caller, job_id, name, "image")
        return Response(content, media_type=media_type_of(content))

    return router
