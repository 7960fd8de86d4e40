"""A run's data interval, and locations that are filled in from it."""

import re
from datetime import datetime
from typing import Any

import pendulum
from airflow.sdk import Context

from starloom.errors import SpecError

# One pair of braces. Two are Jinja's, and so are `{%` and `{#`.
_FIELD = re.compile(r"(?<!\{)\{(\w+)(?::([^{}]*))?\}")


def interval_of(context: Context) -> tuple[datetime, datetime]:
    """In the DAG's time zone. A run without one gets the last interval that had ended by then."""
    dag = context["dag"]
    start, end = context.get("data_interval_start"), context.get("data_interval_end")
    if start is None or end is None:
        run_after = pendulum.instance(context["dag_run"].run_after)
        start, end = _timetable(context).infer_manual_data_interval(run_after=run_after)
    return start.astimezone(dag.timezone), end.astimezone(dag.timezone)


def first_start(context: Context) -> datetime:
    """Where the first interval that the DAG runs begins. Without catch-up, that is this run's."""
    from airflow.timetables.base import TimeRestriction

    dag = context["dag"]
    if dag.catchup and dag.start_date:
        restriction = TimeRestriction(earliest=dag.start_date, latest=None, catchup=True)  # type: ignore[arg-type]
        if first := _timetable(context).next_dagrun_info(
            last_automated_data_interval=None, restriction=restriction
        ):
            return first.data_interval.start  # type: ignore[no-any-return]
    return interval_of(context)[0]


def is_named_as_the_next(location: str, context: Context) -> bool:
    """As when summer time ends, and two hours have one name."""
    from airflow.timetables.base import DataInterval, TimeRestriction

    this = DataInterval(*map(pendulum.instance, interval_of(context)))
    restriction = TimeRestriction(earliest=this.start, latest=None, catchup=True)
    following = _timetable(context).next_dagrun_info(
        last_automated_data_interval=this, restriction=restriction
    )
    if not (following and _FIELD.search(location)):
        return False
    start, end = (moment.astimezone(context["dag"].timezone) for moment in following.data_interval)
    return _filled(location, (start, end)) == fill(location, context)


def _timetable(context: Context) -> Any:
    from airflow.serialization.encoders import coerce_to_core_timetable

    return coerce_to_core_timetable(context["dag"].timetable)


def check_fields(location: str) -> None:
    for field in _FIELD.finditer(location):
        if field[1] not in ("start", "end") or not field[2]:
            raise SpecError(
                f'"{location}": {field[0]} is not known. Write {{start:%Y-%m-%d}} or {{end:%Y-%m-%d}}.'
            )


def fill(location: str, context: Context) -> str:
    """Replace each `{start:FORMAT}` and `{end:FORMAT}`."""
    check_fields(location)
    return _filled(location, interval_of(context)) if _FIELD.search(location) else location


def _filled(location: str, interval: tuple[datetime, datetime]) -> str:
    return _FIELD.sub(lambda field: interval[field[1] == "end"].strftime(field[2]), location)
