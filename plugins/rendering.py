"""Filling templates, in which all text is escaped, and writing CSV."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import humanize
from fastapi import Response
from fastapi.responses import HTMLResponse, StreamingResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from starloom.client.connection import Paged
from starloom.operators import links
from starloom.plugins.charts import figure
from starloom.spec.api import MAX_PAGE, DagOwner, TaskOwner
from starloom.spec.people import includes
from starloom.spec.spreadsheets import as_cell

T = TypeVar("T")

ROWS = 50


def _task_path(owner: TaskOwner | DagOwner) -> str | None:
    """None if it is another Airflow's, whose address only a user has vouched for."""
    if owner.airflow != links.airflow_url():
        return None
    parts = ["dags", owner.dag_id]
    if isinstance(owner, TaskOwner):
        parts += ["runs", owner.run_id, "tasks", owner.task_id]
        parts += ["mapped", str(owner.map_index)] * (owner.map_index >= 0)
    return "/".join([links.airflow_path(), *(quote(part, safe="") for part in parts)])


def _span(start: datetime, end: datetime | None = None) -> str:
    """In its two largest units."""
    seconds = max(0, round(((end or datetime.now(UTC)) - start).total_seconds()))
    for size, unit, smaller, lesser in ((86400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s")):
        if seconds >= size:
            return f"{seconds // size} {unit} {seconds % size // smaller} {lesser}"
    return f"{seconds} s"


_templates = Environment(
    loader=PackageLoader("starloom.plugins"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(
    url=links.page_path, framed=links.framed, task_path=_task_path, includes=includes, span=_span
)
_templates.filters.update(
    figure=figure,
    ago=humanize.naturaltime,
    size=partial(humanize.naturalsize, binary=True),
    part=partial(quote, safe=""),
)


def page(template: str, status_code: int = 200, /, **values: Any) -> Response:
    return HTMLResponse(_templates.get_template(f"{template}.html").render(values), status_code)


def every(read: Callable[..., Paged[T]]) -> Iterator[T]:
    """A whole list, a page at a time. The first is read at once, while a refusal can still be the answer."""

    def from_(some: Paged[T]) -> Iterator[T]:
        yield from some
        while some.next:
            yield from (some := read(limit=MAX_PAGE, cursor=some.next))

    return from_(read(limit=MAX_PAGE))


def spreadsheet(name: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> Response:
    def chunks() -> Iterator[str]:
        (text := io.StringIO()).write("\ufeff")  # or Excel would not read it as UTF-8
        (writer := csv.writer(text)).writerow(map(as_cell, columns))
        for row in rows:
            writer.writerow(map(as_cell, row))
            if text.tell() > 2**16:
                yield text.getvalue()
                text.seek(0)
                text.truncate()
        yield text.getvalue()

    disposition = f"attachment; filename*=UTF-8''{quote(name, safe='')}.csv"
    return StreamingResponse(chunks(), media_type="text/csv", headers={"Content-Disposition": disposition})
