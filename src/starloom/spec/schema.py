"""Base classes and value types, and validation errors put into words."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from starloom.errors import SpecError

M = TypeVar("M", bound=BaseModel)


class Record(BaseModel):
    """Something that Starloom writes. Unknown keys are ignored, so a newer writer may add some."""

    model_config = ConfigDict(frozen=True)


class Section(BaseModel):
    """Something that a user writes. An unknown key is an error."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            for key in given:
                if key not in cls.model_fields:
                    raise ValueError(f'unknown key "{key}". {suggest(str(key), cls.model_fields)}')
        return given


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or lists them when none is near."""
    by_case = {word.lower(): word for word in known}
    if near := difflib.get_close_matches(wrong.lower(), by_case, n=1):
        return f'Did you mean "{by_case[near[0]]}"?'
    words = list(by_case.values())
    return f"Choose from: {', '.join(words[:30])}{', …' if len(words) > 30 else '.'}"


def validate(schema: type[M], given: Any, where: str) -> M:
    """Build `schema` from `given`, or raise a `SpecError` that names each wrong key."""
    try:
        return schema.model_validate(given)
    except ValidationError as error:
        raise SpecError(f"{where}: {describe(error.errors())}") from None


def from_variables(schema: type[M]) -> M:
    """Build `schema` from the variables that have its fields' names, in capitals, after STARLOOM_."""
    given = {name: os.environ.get(f"STARLOOM_{name.upper()}") for name in schema.model_fields}
    return validate(schema, {name: value for name, value in given.items() if value}, "STARLOOM_ variables")


def describe(problems: Iterable[Mapping[str, Any]]) -> str:
    """Pydantic's findings, one a line. Values are left out, because some are secret."""
    lines = []
    for problem in problems:
        key = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"])
        rule = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            rule = "this key is required."
        elif problem["type"] == "model_type":
            rule = "expected keys and values."
        lines.append(f"{key.removeprefix('.')}: {rule}" if key else rule)
    return "\n".join(lines)


def _quantity(units: Mapping[str, float], example: str) -> BeforeValidator:
    def parse(given: Any) -> Any:
        if not isinstance(given, str):
            return given
        found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", given.lower())
        if not found or found[2] not in units:
            raise ValueError(f'"{given}" is not understood; write it like {example}.')
        return float(found[1]) * units[found[2]]

    return BeforeValidator(parse)


def check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name):
        raise SpecError(
            f'"{name}" is not a name: use up to 100 letters, digits, ".", "_" and "-", '
            "starting with a letter or digit."
        )
    return name


_SECONDS = {"": 1, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("i", 1024), ("ib", 1024))
}

Seconds = Annotated[float, _quantity(_SECONDS, "90s, 5m or 2h"), Field(gt=0)]
Bytes = Annotated[float, _quantity(_BYTES, "500MB or 8GiB"), Field(gt=0)]
#: A time that can be moved into any zone. It is held in UTC, because within one zone Python compares
#: clock times, which repeat when summer time ends.
Moment = Annotated[
    AwareDatetime,
    Field(gt=datetime(2, 1, 1, tzinfo=UTC), lt=datetime(9999, 1, 1, tzinfo=UTC)),
    AfterValidator(lambda given: given.astimezone(UTC)),
]
Name = Annotated[str, AfterValidator(check_name)]

#: Lets a user write one value where a list is expected, or leave the key empty.
one_or_many = BeforeValidator(
    lambda given: [] if given is None else given if isinstance(given, list | tuple) else [given]
)

#: How a spec names a user's function or class: package.module:name.
IMPORTABLE = r"\w+(\.\w+)*:\w+"
