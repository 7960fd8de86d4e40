"""The named Keras inputs that a model function is given."""

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import accumulate
from typing import Any

import keras
from keras import ops

from starloom.feed.layout import NUMBERS, VECTORS, Group, groups_of
from starloom.spec.job import Spec
from starloom.spec.schema import suggest


class Inputs(Mapping[str, Any]):
    """Keras tensors by feature name.

    A categorical or multi-valued feature is [batch, dim]. A sequence is [batch, max_length, dim],
    and `<name>_mask` is [batch, max_length], 1 where it has an id. A scaled number is [batch, 1],
    and so is `<name>_missing`. A vector is [batch, size].
    """

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._groups = groups_of(spec)
        #: What the engine feeds: a few large tensors, of which the named ones are slices.
        self.fed: dict[str, Any] = {}
        self._places: dict[str, tuple[str, int | None]] = {}
        self._slices = cache(self._slice)
        for group in self._groups:
            self._declare(group.name, group.shape)
            for i, feature in enumerate(group.features):
                self._places[feature.name] = group.name, None if group.sequence else i
            if group.sequence:
                self._declare(group.mask_name, group.shape[:1])
                self._places[f"{group.sequence.name}_mask"] = group.mask_name, None
        names = [feature.name for feature in spec.features.numeric]
        if names:
            self._declare(NUMBERS, (2 * len(names),))
        for i, name in enumerate([*names, *(f"{name}_missing" for name in names)]):
            self._places[name] = NUMBERS, i
        if vectors := spec.features.vector:
            self._declare(VECTORS, (sum(feature.size for feature in vectors),))
        self._places |= {feature.name: (VECTORS, i) for i, feature in enumerate(vectors)}

    @property
    def numbers(self) -> Any | None:
        """All scaled numbers, then their missing flags and then all vectors, side by side."""
        parts = [self.fed[name] for name in (NUMBERS, VECTORS) if name in self.fed]
        return ops.concatenate(parts, axis=1) if len(parts) > 1 else next(iter(parts), None)

    def fields(self, *, sequences: bool = True) -> list[Any]:
        """Every id feature as one vector, in a few tensors of [batch, features, dim].

        A sequence is given as the mean of its ids.
        """
        return [self._pooled(group) for group in self._groups if sequences or not group.sequence]

    def __getitem__(self, name: str) -> Any:
        if name not in self._places:
            raise KeyError(f'There is no input "{name}". {suggest(name, self._places)}')
        source, place = self._places[name]
        return self.fed[source] if place is None else self._slices(source)[place]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def _declare(self, name: str, shape: tuple[int, ...]) -> None:
        self.fed[name] = keras.Input(shape, name=name)

    def _slice(self, source: str) -> list[Any]:
        """All at once, because the gradient of one split is far cheaper than that of many slices."""
        tensor = self.fed[source]
        if source == VECTORS:
            *cuts, _ = accumulate(feature.size for feature in self.spec.features.vector)
            return list(ops.split(tensor, cuts, axis=1)) if cuts else [tensor]
        return list(ops.split(flatten(tensor), tensor.shape[1], axis=1))

    def _pooled(self, group: Group) -> Any:
        if not group.sequence:
            return self.fed[group.name]
        # Places beyond a sequence's end hold zeros already.
        length = ops.maximum(ops.sum(self.fed[group.mask_name], axis=1, keepdims=True), 1.0)
        return ops.sum(self.fed[group.name], axis=1, keepdims=True) / ops.expand_dims(length, 2)


def flatten(tensor: Any) -> Any:
    return keras.layers.Flatten()(tensor)
