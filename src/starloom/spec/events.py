"""What a job shows: scalars, tables and images. Worker 0 writes them to the store in batches."""

from datetime import datetime
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, ConfigDict, Field, FiniteFloat, model_validator

from starloom.job import MAX_EXHIBIT_BYTES, MAX_STEP, media_type_of
from starloom.spec.schema import Record

#: For each job. Further names are left out.
MAX_SCALARS, MAX_EXHIBITS = 200, 100
#: For each batch.
MAX_POINTS, EXHIBITS_AT_ONCE = 5000, 4


def as_label(name: str) -> str:
    """Any text as a name that both databases can index."""
    return "".join(char if char.isprintable() else "\ufffd" for char in name[:200]) or "\ufffd"


Label = Annotated[str, AfterValidator(as_label)]
Cell = bool | int | FiniteFloat | str | None


class Point(NamedTuple):
    step: Annotated[int, Field(ge=0, le=MAX_STEP)]
    #: Seconds since 1970.
    at: Annotated[float, Field(ge=0, le=2**35)]
    #: None if it was not a finite number.
    value: FiniteFloat | None


class Table(Record):
    columns: list[str]
    rows: list[list[Cell]]


class Exhibit(Record):
    """A table or an image. It takes the place of an earlier one with its name."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    name: Label
    table: Table | None = None
    image: Annotated[bytes, Field(max_length=MAX_EXHIBIT_BYTES)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.table is None:
            media_type_of(self.image or b"")
        return self


class Events(Record):
    scalars: dict[Label, list[Point]] = {}
    exhibits: list[Exhibit] = Field(default=[], max_length=EXHIBITS_AT_ONCE)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(map(len, self.scalars.values())) > MAX_POINTS:
            raise ValueError(f"a batch holds at most {MAX_POINTS:,} points.")
        return self


def events_path(attempt: int, number: int) -> str:
    """Within the job's folder. Numbers run from 1, so the next is found without a listing."""
    return f"events/{attempt}-{number}.json"


class PointView(Record):
    attempt: int
    step: int
    at: datetime
    value: float | None


class ScalarView(Record):
    """A scalar's course, in a few hundred runs of neighbouring points. Each list has an entry for each."""

    name: str
    #: How many points there are, and the value of the last.
    count: int
    latest: float | None
    #: Of each run's last point.
    attempts: list[int]
    steps: list[int]
    #: Over its finite values. None if it has none.
    means: list[float | None]
    lows: list[float | None]
    highs: list[float | None]


class ExhibitView(Record):
    name: str
    kind: Literal["table", "image"]
    updated: datetime
