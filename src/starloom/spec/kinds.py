"""The three kinds of spec, which are told apart by their keys."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any

from pydantic import WrapValidator
from pydantic_core import to_json

from starloom.errors import SpecError
from starloom.spec.command import CommandSpec
from starloom.spec.job import Spec
from starloom.spec.supervised import SupervisedSpec

AnySpec = Spec | SupervisedSpec | CommandSpec

_TITLES = {Spec: "a feed model", SupervisedSpec: "a supervised model", CommandSpec: "a command"}


def kind_of(given: Any) -> type[AnySpec]:
    if isinstance(given, AnySpec):
        return type(given)
    keys = given if isinstance(given, Mapping) else {}
    return SupervisedSpec if "task" in keys else CommandSpec if "command" in keys else Spec


@lru_cache(256)
def _from_json(text: bytes) -> AnySpec:
    """Checking a spec takes a millisecond, and a list of versions holds the same one many times."""
    return kind_of(given := json.loads(text)).model_validate(given)


#: For a field that holds any of them.
SomeSpec = Annotated[
    AnySpec,
    WrapValidator(lambda given, _: given if isinstance(given, AnySpec) else _from_json(to_json(given))),
]


def as_feed(spec: AnySpec) -> Spec:
    if not isinstance(spec, Spec):
        raise SpecError(f'"{spec.name}" is {title_of(spec)}, and this works only with a feed model.')
    return spec


def title_of(spec: AnySpec) -> str:
    return _TITLES[type(spec)]
