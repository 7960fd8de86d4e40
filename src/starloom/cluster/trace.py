"""Reading a trace of jobs."""

import csv
from pathlib import Path

from pydantic import ConfigDict, Field

from starloom.errors import DataError
from starloom.spec.resources import Priority
from starloom.spec.schema import Record, validate


class TraceJob(Record):
    model_config = ConfigDict(allow_inf_nan=False)

    job: str
    space: str
    submit_s: float = Field(ge=0, le=1e11)
    duration_s: float = Field(ge=0, le=1e9)
    gpus: int = Field(ge=1)
    priority: Priority = "auto"


def read_trace(path: Path) -> list[TraceJob]:
    """A CSV file with a column for each of a job's fields. Others are ignored."""
    jobs: dict[str, TraceJob] = {}
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.reader(file, skipinitialspace=True)
            header = [name.strip().lower() for name in next(rows, [])]
            wanted = [name for name, field in TraceJob.model_fields.items() if field.is_required()]
            if lacking := [name for name in wanted if name not in header]:
                raise DataError(f'{path} has no column "{lacking[0]}". It must begin: {",".join(wanted)}')
            for row in filter(any, rows):
                where = f"{path}, line {rows.line_num}"
                if any(row[len(header) :]):
                    raise DataError(f"{where}: there are more values than columns.")
                given = {
                    name: value.strip() for name, value in zip(header, row, strict=False) if value.strip()
                }
                job = validate(TraceJob, given, where)
                if jobs.setdefault(job.job, job) is not job:
                    raise DataError(f'{where}: job "{job.job}" is there twice.')
    except (OSError, UnicodeError, csv.Error) as error:
        raise DataError(f"{path} cannot be read as CSV in UTF-8: {error}") from None
    if not jobs:
        raise DataError(f"{path} has no jobs.")
    return list(jobs.values())
