"""The spec's `stream` section, and what else is said about Kafka topics."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, model_validator

from starloom.spec.schema import Seconds, Section

#: `max_bad` is counted among this many messages in a row.
BAD_MESSAGE_WINDOW = 10_000
TOPIC_PREFIX = "kafka://"


def check_topic(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name) or name in (".", ".."):
        raise ValueError(f'"{name}" is not a topic: use up to 249 letters, digits, ".", "_" and "-".')
    return name


def _check_dead_letter(location: str) -> str:
    if location.startswith(TOPIC_PREFIX):
        check_topic(location.removeprefix(TOPIC_PREFIX))
    return location


Topic = Annotated[str, AfterValidator(check_topic)]
#: The next offset to read, by partition.
Offsets = dict[int, int]


class Subscription(Section):
    """How a topic is read, and what becomes of the messages that cannot be used."""

    topic: Topic
    #: Where a reader that has no offsets yet begins.
    start: Literal["earliest", "latest"] = "earliest"
    group: str | None = Field(default=None, min_length=1)
    #: `kafka://TOPIC`, or a folder. By default a folder within the job's own.
    dead_letter: Annotated[str, AfterValidator(_check_dead_letter)] | None = None
    max_bad: int = Field(default=100, ge=0, le=BAD_MESSAGE_WINDOW)
    #: What to do about records that retention removed before they were read.
    if_gone: Literal["fail", "skip"] = "fail"

    @property
    def dead_letter_folder(self) -> str | None:
        return None if not self.dead_letter or self.dead_letter.startswith(TOPIC_PREFIX) else self.dead_letter

    @model_validator(mode="after")
    def _refuse_loop(self) -> "Subscription":
        if self.dead_letter == TOPIC_PREFIX + self.topic:
            raise ValueError("dead_letter: this is the topic that is read. Name another.")
        return self


class Stream(Subscription):
    format: Literal["json", "tf_example", "arrow"] = "json"
    delta_every: Seconds = 1.0
    version_every: Seconds = 3600.0
    #: Live metrics cover the latest `live_rows`, and are not known until there are a sixteenth as many.
    live_rows: int = Field(default=65_536, ge=16, le=2**24)


class OffsetRange(Section):
    start: int = Field(ge=0)
    #: The first offset that is not copied.
    stop: int = Field(ge=0)

    @model_validator(mode="before")
    @classmethod
    def _allow_pair(cls, given: object) -> object:
        is_pair = isinstance(given, list | tuple) and len(given) == 2
        return dict(zip(("start", "stop"), given, strict=True)) if is_pair else given  # type: ignore[call-overload]

    @model_validator(mode="after")
    def _check_order(self) -> "OffsetRange":
        if self.stop < self.start:
            raise ValueError(f"the range stops at {self.stop}, before it starts at {self.start}.")
        return self
