"""From Arrow columns to keys, numbers and labels. No Python object is made for a value."""

from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import Literal

import numpy as np
import pyarrow as pa

from starloom.feed import values
from starloom.feed.expressions import Derived
from starloom.feed.keys import MISSING, keys_of, salt_of
from starloom.feed.layout import NUMBERS, VECTORS, Group, groups_of
from starloom.jit import Array, kernel
from starloom.spec.features import IdFeature, ListFeature, SequenceFeature
from starloom.spec.job import Spec
from starloom.storage.formats.base import Columns
from starloom.training.reader import Rows
from starloom.training.source import BadValueError

LABELS, WEIGHTS, USERS = "labels", "weights", "users"


class Decoder:
    """Decodes the columns that one purpose needs, and no others."""

    def __init__(self, spec: Spec, purpose: Literal["train", "evaluate", "predict", "scale"]) -> None:
        data, features, everything = spec.data, spec.features, purpose != "scale"
        self._spec, self._groups = spec, groups_of(spec) if everything else []
        self._vectors = features.vector if everything else []
        self._labelled = purpose in ("train", "evaluate")
        self._user = data.user if purpose == "evaluate" else None
        self._negatives: dict[str, set[float]] = {label: set() for label in data.label}
        self._salts = {f.name: salt_of(f.table_name) for f in features.ids}

        ids = [f.source for group in self._groups for f in group.features]
        ids += filter(None, [self._user])
        weights = [group.bag.weights for group in self._groups if group.bag]
        numbers = [f.source for f in (*features.numeric, *self._vectors)]
        numbers += filter(None, [*data.label, data.weight] if self._labelled else [])
        self._names = list(filter(None, [*ids, *numbers, *weights]))
        self._derived = [name for name in self._names if name in data.derived]
        exact = data.stored_columns(*filter(None, [*ids, *weights]), *self._derived)
        lists = [[f.source, getattr(f, "weights", None)] for f in features.lists if not f.separator]
        self.columns = Columns(
            data.stored_columns(*self._names),
            ids=frozenset(f.source for f in features.categorical),
            numbers=frozenset(numbers).difference(exact),
            lists=frozenset(name for names in lists for name in names if name),
        )

    def __call__(self, batch: pa.RecordBatch, known: Mapping[str, Array] = MappingProxyType({})) -> Rows:
        """`known` has, by name, the keys or numbers of features that are decoded already."""
        columns = Derived(batch, self._spec.data, self._derived)
        rows: Rows = {NUMBERS: self._numeric(columns, known)}
        for group in self._groups:
            if feature := group.bag or group.sequence:
                rows |= self._lists(columns, group, feature)
            else:
                rows[group.name] = _side_by_side(
                    [known[f.name] if f.name in known else self._ids(columns, f) for f in group.features]
                )
        if self._vectors:
            rows[VECTORS] = np.hstack([_vectors(columns, f.source, f.size) for f in self._vectors])
        if self._labelled:
            labels = [
                labels_of(columns, name, loss.kind, self._negatives[name])
                for name, loss in self._spec.losses.items()
            ]
            rows[LABELS] = np.stack(labels, axis=1, dtype=np.float32)
            rows[WEIGHTS] = _weights(columns, self._spec.data.weight)
        if self._user:
            rows[USERS] = self._ids(columns, IdFeature(name=self._user))
        return rows

    def _numeric(self, columns: Derived, known: Mapping[str, Array]) -> Array:
        """The numeric features, in float64 so that timestamps keep their seconds. NaN is missing."""
        found = []
        for feature in self._spec.features.numeric:
            if (numbers := known.get(feature.name)) is None:
                with values.naming(f'number "{feature.source}"', "a number"):
                    numbers = values.numbers_of(columns[feature.source], columns.locale)
            found.append(numbers.view(np.uint64))
        return _side_by_side(found).view(np.float64) if found else np.empty((columns.size, 0))

    def _ids(self, columns: Derived, feature: IdFeature) -> Array:
        with values.naming(f'id "{feature.source}"', "one id a row. Lists go under multi_valued or sequence"):
            values.check_single(columns[feature.source])
            return keys_of(columns[feature.source], self._salts.get(feature.name, np.uint64(0)))

    def _lists(self, columns: Derived, group: Group, feature: ListFeature) -> Rows:
        to_keys = partial(keys_of, salt=self._salts[feature.name])
        with values.naming(f'"{feature.source}"', "lists of ids, or text and the feature's `separator`"):
            keys, ends = values.lists_of(columns[feature.source], feature.separator, to_keys)
        most = feature.max_length if isinstance(feature, SequenceFeature) else len(keys)
        offsets, kept = _keep_last(keys, ends, most)
        rows = {group.name: pa.LargeListArray.from_arrays(offsets, keys[kept])}
        if group.bag and (name := group.bag.weights):
            with values.naming(f'"{name}"', "lists of numbers, or text and the feature's `separator`"):
                weights, weight_ends = values.lists_of(
                    columns[name], feature.separator, partial(values.finite_numbers, locale=columns.locale)
                )
                if (unequal := weight_ends != ends).any():
                    raise BadValueError(int(unequal.argmax()), f'is not as long as "{feature.source}".')
            rows[group.weights_name] = pa.LargeListArray.from_arrays(offsets, weights[kept])
        return rows


def labels_of(columns: Derived, name: str, kind: str, negatives: set[float]) -> Array:
    """`negatives` gathers how they were written, because with both -1 and 0, one may mean "unknown"."""
    expected = "0/1 or true/false" if kind == "binary" else "a finite number"
    with values.naming(f'label "{name}"', expected):
        labels = values.numbers_of(columns[name], columns.locale, expected)
        if kind != "binary":
            values.require(values.fits_float32(labels), labels, expected)
            return labels
        values.require((labels == 0) | (np.abs(labels) == 1), labels, expected)
        found = {value for value in (0, -1) if (labels == value).any()}
        if len(negatives | found) > 1:
            row = int((labels == min(found - negatives)).argmax())
            raise BadValueError(
                row,
                f"is {labels[row]:g}, and {-1 - labels[row]:z.0f} in other rows. Say what they mean "
                "with data.derived or data.filter.",
                whole_column=True,
            )
        negatives |= found
    return np.maximum(labels, 0)


def _weights(columns: Derived, name: str | None) -> Array:
    if name is None:
        return np.ones(columns.size, np.float32)
    with values.naming(f'weight "{name}"', "a number"):
        weights = values.numbers_of(columns[name], columns.locale)
        values.require(values.fits_float32(weights) & (weights >= 0), weights, "a finite number, 0 or more")
    return weights.astype(np.float32)


def _vectors(columns: Derived, name: str, size: int) -> Array:
    with values.naming(f'vector "{name}"', "lists of numbers"):
        return values.vectors_of(columns[name], size, columns.locale)


def _side_by_side(columns: list[Array]) -> Array:
    """Rows are shuffled, so each row's values should lie together."""
    return _transpose(np.concatenate(columns).reshape(len(columns), -1))


@kernel
def _transpose(columns: Array) -> Array:
    rows = np.empty(columns.shape[::-1], columns.dtype)
    for first in range(0, len(rows), 64):
        for column in range(len(columns)):
            for row in range(first, min(first + 64, len(rows))):
                rows[np.uint64(row), column] = columns[column, np.uint64(row)]
    return rows


@kernel
def _keep_last(keys: Array, ends: Array, most: int) -> tuple[Array, Array]:
    """The offsets of the lists and the places of their last `most` keys, without the missing ones."""
    offsets, kept = np.zeros(len(ends) + 1, np.int64), np.empty(len(keys), np.int64)
    start = count = 0
    for row, end in enumerate(ends):
        excess = -most
        for i in range(start, end):
            excess += keys[i] != MISSING
        for i in range(start, end):
            if keys[i] != MISSING:
                excess -= 1
                if excess < 0:
                    kept[count] = i
                    count += 1
        offsets[row + 1], start = count, end
    return offsets, kept[:count]
