"""A run's data interval, and locations that are filled in from it."""

import re
from datetime import datetime

from airflow.sdk import Context

from starloom.errors import SpecError

# One pair of braces. Two are Jinja's, and so are `{%` and `{#`.
_FIELD = re.compile(r"(?<!\{)\{(\w+)(?::([^{}]*))?\}")


def interval_of(context: Context) -> tuple[datetime, datetime]:
    """In the DAG's time zone. A run without one gets the last interval that had ended by then."""
    dag = context["dag"]
    start, end = context.get("data_interval_start"), context.get("data_interval_end")
    if start is None or end is None:
        import pendulum
        from airflow.serialization.encoders import coerce_to_core_timetable

        run_after = pendulum.instance(context["dag_run"].run_after)
        start, end = coerce_to_core_timetable(dag.timetable).infer_manual_data_interval(run_after=run_after)
    return start.astimezone(dag.timezone), end.astimezone(dag.timezone)


def check_fields(location: str) -> None:
    for field in _FIELD.finditer(location):
        if field[1] not in ("start", "end") or not field[2]:
            raise SpecError(
                f'"{location}": {field[0]} is not known. Write {{start:%Y-%m-%d}} or {{end:%Y-%m-%d}}.'
            )


def fill(location: str, context: Context) -> str:
    """Replace each `{start:FORMAT}` and `{end:FORMAT}`."""
    check_fields(location)
    return _FIELD.sub(lambda field: interval_of(context)[field[1] == "end"].strftime(field[2]), location)
