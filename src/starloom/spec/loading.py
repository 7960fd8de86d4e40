"""Reading a spec from a YAML file or a mapping."""

import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml

from starloom.errors import SpecError
from starloom.spec import locations
from starloom.spec.job import Spec
from starloom.spec.schema import validate
from starloom.spec.stream import Subscription

S = TypeVar("S", bound=Subscription)
SpecSource = str | os.PathLike[str] | Mapping[str, Any] | Spec


@dataclass(frozen=True)
class LoadedSpec:
    spec: Spec
    #: Relative paths were resolved from here, and the user's own model is looked for here.
    folder: Path


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f'"{key.value}" is set twice', problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def load_spec(source: SpecSource, base: Path | None = None) -> LoadedSpec:
    """Check a spec and make its locations absolute. A relative `source` is taken from `base`."""
    folder = (base or Path()).absolute()
    if isinstance(source, Mapping | Spec):
        spec = validate(Spec, source, "spec")
    else:
        path = Path(locations.resolve(source, folder))
        spec, folder = validate(Spec, _read_yaml(path), str(path)), path.parent
    absolute = {
        key: [locations.resolve(location, folder) for location in getattr(spec.data, key)]
        for key in ("train", "validation")
    }
    changes = {
        "data": spec.data.model_copy(update=absolute),
        "stream": spec.stream and anchored(spec.stream, folder),
    }
    return LoadedSpec(spec.model_copy(update=changes), folder)


def anchored(subscription: S, base: Path) -> S:
    """With its folder for dead letters made absolute."""
    folder = subscription.dead_letter_folder
    changes = {"dead_letter": locations.resolve_output(folder, base)} if folder else {}
    return subscription.model_copy(update=changes)


def _read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return yaml.load(file, _Loader)
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise SpecError(f"{path} is not valid YAML: {error}") from None
