"""The `data` section of a spec: where the samples are, how they are written, and which count."""

import codecs
from datetime import datetime
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import Field, ModelWrapValidatorHandler, field_validator, model_validator

from starloom.spec.expression import Expression, trace
from starloom.spec.schema import Seconds, Section, one_or_many

MAX_COLUMNS = 10_000

FormatName = Literal["parquet", "orc", "arrow", "csv", "tsv", "jsonl", "tfrecord", "libsvm", "libffm"]


class Format(Section):
    """What a file does not say about itself."""

    #: For files whose name does not tell.
    kind: FormatName | None = None
    #: For CSV without a header.
    columns: list[str] = Field(default=[], max_length=MAX_COLUMNS)
    delimiter: str | None = None
    quoted: bool | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8"

    @property
    def has_quotes(self) -> bool:
        return self.quoted is not False

    @model_validator(mode="wrap")
    @classmethod
    def _allow_bare_kind(cls, given: object, build: ModelWrapValidatorHandler[Self]) -> Self:
        return build({"kind": given} if isinstance(given, str) else given)

    @field_validator("delimiter")
    @classmethod
    def _check_delimiter(cls, given: str | None) -> str | None:
        given = "\t" if given in ("tab", r"\t") else given
        if given is not None and (len(given.encode()) != 1 or given in '"\r\n\0'):
            raise ValueError("give one ASCII character that is neither a quote nor a line break.")
        return given

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, given: str) -> str:
        try:
            "".encode(given)
            return codecs.lookup(given).name
        except LookupError:
            raise ValueError(f'"{given}" is not an encoding. Try gbk, cp1252 or utf-16.') from None


class Split(Section):
    """The latest rows, or a share of all, are held out for validation."""

    by: str | None = None
    at: datetime | None = None
    last: Seconds | None = None
    share: float | None = Field(default=None, gt=0, lt=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if [self.at, self.last, self.share].count(None) != 2:
            raise ValueError("give either `at`, a time, or `last`, such as 1d, or `share`, such as 0.05.")
        if (self.by is None) == (self.share is None):
            raise ValueError("`at` and `last` need `by`, the column of times, and `share` takes none.")
        return self


class Data(Section):
    train: Annotated[list[str], one_or_many] = []
    validation: Annotated[list[str], one_or_many] = []
    label: Annotated[list[str], one_or_many, Field(min_length=1)]
    weight: str | None = None
    user: str | None = None
    format: Format = Format()
    derived: dict[str, Expression] = Field(default={}, max_length=MAX_COLUMNS)
    filter: Expression | None = None
    timezone: str = "UTC"
    split: Split | None = None
    keep_negatives: float = Field(default=1.0, gt=0, le=1)
    max_bad_rows: int = Field(default=0, ge=0, le=100_000)

    def stored_columns(self, *names: str) -> list[str]:
        """The files' own columns that these come from."""
        return trace(names, self.derived)[1]

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, given: str) -> str:
        try:
            return ZoneInfo(given).key
        except (KeyError, ValueError, OSError):
            raise ValueError(f'"{given}" is not a time zone. Write it like Asia/Shanghai.') from None
