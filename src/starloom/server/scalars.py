"""Jobs' scalars in the catalog.

Every few rows of a level are summed up in one row of the next, as they come. So a chart of any number of
points reads a few hundred rows, and still shows every spike.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import and_, bindparam, insert, select
from sqlalchemy.orm import Session

from starloom.errors import NotFoundError
from starloom.server.tables import Job, PointRow, Scalar
from starloom.spec.events import MAX_SCALARS, Point, ScalarView

_FAN, _CHARTED_ROWS = 4, 600


class _Run(NamedTuple):
    attempt: int
    step: int
    at: float
    mean: float | None
    low: float | None = None
    high: float | None = None


_FROM = (
    select(*(getattr(PointRow, name) for name in _Run._fields))
    .where(and_(PointRow.scalar_id == bindparam("id"), PointRow.level == bindparam("level")))
    .where(PointRow.number >= bindparam("first"))
    .order_by(PointRow.number)
)


def of(session: Session, job_id: int) -> dict[str, Scalar]:
    return {s.name: s for s in session.scalars(select(Scalar).filter_by(job_id=job_id).order_by(Scalar.id))}


def find(session: Session, job: Job, name: str) -> Scalar:
    if found := session.scalar(select(Scalar).filter_by(job_id=job.id, name=name)):
        return found
    raise NotFoundError(f'Job {job.id} has no scalar "{name}".')


def append(session: Session, job_id: int, attempt: int, batch: dict[str, list[Point]]) -> None:
    known, rows = of(session, job_id), []
    for name, points in batch.items():
        if points and name not in known and len(known) < MAX_SCALARS:
            session.add(known.setdefault(name, Scalar(job_id=job_id, name=name, count=0)))
            session.flush()
        if not (points and (scalar := known.get(name))):
            continue
        level, count, new = 0, scalar.count, [_Run(attempt, *point) for point in points]
        while new:
            place = {"scalar_id": scalar.id, "level": level}
            rows += [{**place, "number": number, **run._asdict()} for number, run in enumerate(new, count)]
            runs = [*_left_over(session, scalar, level), *new] if count % _FAN + len(new) >= _FAN else []
            new = [_merged(runs[start : start + _FAN]) for start in range(0, len(runs) - _FAN + 1, _FAN)]
            level, count = level + 1, count // _FAN
        scalar.count, scalar.latest = scalar.count + len(points), points[-1].value
    if rows:
        session.connection().execute(insert(PointRow), rows)


def view(session: Session, scalar: Scalar) -> ScalarView:
    top = 0
    while scalar.count // _FAN**top > _CHARTED_ROWS:
        top += 1
    runs = _read(session, scalar, top, 0)
    for level in reversed(range(top)):
        runs += _left_over(session, scalar, level)
    return ScalarView(
        name=scalar.name,
        count=scalar.count,
        latest=scalar.latest,
        attempts=[run.attempt for run in runs],
        steps=[run.step for run in runs],
        means=[run.mean for run in runs],
        lows=[run.mean if run.low is None else run.low for run in runs],
        highs=[run.mean if run.high is None else run.high for run in runs],
    )


def _left_over(session: Session, scalar: Scalar, level: int) -> list[_Run]:
    """The rows of a level that the next does not sum up yet."""
    count = scalar.count // _FAN**level
    return _read(session, scalar, level, count - count % _FAN) if count % _FAN else []


def _read(session: Session, scalar: Scalar, level: int, first: int) -> list[_Run]:
    found = session.connection().execute(_FROM, {"id": scalar.id, "level": level, "first": first})
    return list(map(_Run._make, found.all()))


def _merged(runs: Sequence[_Run]) -> _Run:
    means = [run.mean for run in runs if run.mean is not None]
    values = [value for run in runs for value in (run.mean, run.low, run.high) if value is not None]
    if not values:
        return runs[-1]
    # Rounding must not carry the mean beyond its values, and so perhaps to infinity.
    low, high, mean = min(values), max(values), sum(each / len(means) for each in means)
    return _Run(*runs[-1][:3], min(max(mean, low), high), low, high)
