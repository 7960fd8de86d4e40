"""A training job's place in a lineage: the chain of versions that each learnt one interval of data."""

from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import Field, model_validator

from starloom.spec.schema import Moment, Record, Seconds, Section


def moment(when: datetime) -> str:
    return f"{when.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC".replace(":00 UTC", " UTC")


class Checks(Section):
    """How far a partition may differ from recent ones. None turns a check off."""

    #: By what factor its rows per hour may be more or fewer.
    rows: float | None = Field(default=10.0, gt=1)
    #: By what factor a binary label's share of positives may be higher or lower.
    label_rate: float | None = Field(default=2.0, gt=1)
    #: By how much an input's share of missing values may rise.
    nulls: float | None = Field(default=0.2, gt=0, le=1)
    recent: int = Field(default=24, ge=1, le=1000)


class Profile(Record):
    """What the checks know of a partition."""

    rows: int
    hours: float
    label_rates: dict[str, float]
    null_rates: dict[str, float]


class Span(Section):
    start: Moment
    end: Moment

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.end <= self.start:
            raise ValueError(f"the interval from {moment(self.start)} to {moment(self.end)} is empty.")
        return self

    @property
    def hours(self) -> float:
        return (self.end - self.start).total_seconds() / 3600

    def __str__(self) -> str:
        return f"{moment(self.start)} to {moment(self.end)}"


class Interval(Span):
    #: Where a lineage that does not exist yet begins from nothing, unless it has a `base`.
    origin: Moment
    #: The offline version that the lineage begins from. One with newer data than the last rebases it.
    base: str | None = None
    #: When that version's data ends, if it does not say so itself.
    base_end: Moment | None = None
    gate: dict[str, str] = {}
    #: Whether a child that fails its gate is still the next one's parent.
    inherit_refused: bool = True
    if_broken: Literal["fail", "skip"] = "fail"
    #: How long the job waits while nothing is making its parent.
    patience: Seconds = 86_400.0


class SkipRequest(Span):
    #: Whether an interval that was already trained on is dropped.
    replace: bool = False


class RebaseRequest(Section):
    version: str
    #: When that version's data ends, if it does not say so itself.
    data_end: Moment | None = None


#: base:    an offline version, or nothing, that the lineage begins or begins again from
#: trained: a child that the next interval builds on
#: refused: a child that failed its gate and is passed over
#: skipped: an interval that was not trained on
LinkKind = Literal["base", "trained", "refused", "skipped"]


class LinkView(Record):
    start: datetime | None
    end: datetime
    kind: LinkKind
    model: str | None
    stale: bool


class Gap(Record):
    """What a job waits for when nothing is making its parent."""

    #: Where the first interval that is needed begins.
    start: datetime
    #: Whether this is the latest interval for which a task waits.
    is_last: bool
