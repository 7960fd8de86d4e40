"""Reading a spec from a YAML file or a mapping."""

import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import yaml

from starloom.errors import SpecError
from starloom.spec import locations
from starloom.spec.command import CommandSpec
from starloom.spec.job import Spec
from starloom.spec.kinds import AnySpec, as_feed, kind_of
from starloom.spec.schema import validate
from starloom.spec.stream import Subscription
from starloom.spec.supervised import SupervisedSpec

S = TypeVar("S", bound=Subscription)
SpecSource = str | os.PathLike[str] | Mapping[str, Any] | AnySpec
K = TypeVar("K", bound=AnySpec, covariant=True)


@dataclass(frozen=True)
class LoadedSpec(Generic[K]):
    spec: K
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


def load_spec(source: SpecSource | LoadedSpec[AnySpec], base: Path | None = None) -> LoadedSpec[Spec]:
    """That of a feed model."""
    loaded = load_any(source, base)
    return LoadedSpec(as_feed(loaded.spec), loaded.folder)


def load_trainable(source: SpecSource | LoadedSpec[AnySpec], base: Path) -> LoadedSpec[Spec | SupervisedSpec]:
    loaded = load_any(source, base)
    if isinstance(loaded.spec, CommandSpec):
        raise SpecError(f'"{loaded.spec.name}" is a command. Give its keys to HorovodJobOperator.')
    return LoadedSpec(loaded.spec, loaded.folder)


def load_any(source: SpecSource | LoadedSpec[AnySpec], base: Path | None = None) -> LoadedSpec[AnySpec]:
    """Check a spec and make its locations absolute. A relative `source` is taken from `base`."""
    if isinstance(source, LoadedSpec):
        return source
    folder, given, where = (base or Path()).absolute(), source, "spec"
    if isinstance(source, str | os.PathLike):
        path = Path(locations.resolve(source, folder))
        folder, given, where = path.parent, _read_yaml(path), str(path)
    spec = validate(kind_of(given), given, where)

    def absolute(places: Mapping[str, list[str]]) -> dict[str, list[str]]:
        return {key: [locations.resolve(place, folder) for place in some] for key, some in places.items()}

    changes: dict[str, object]
    if isinstance(spec, CommandSpec):
        changes = {"inputs": absolute(spec.inputs)}
    else:
        places = absolute({"train": spec.data.train, "validation": spec.data.validation})
        changes = {"data": spec.data.model_copy(update=places)}
    if isinstance(spec, Spec) and spec.stream:
        changes["stream"] = anchored(spec.stream, folder)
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
