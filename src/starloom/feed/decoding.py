"""From Arrow columns to keys, numbers and labels. No Python object is made for a value."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from starloom.feed.keys import MISSING, is_text, keys_of, salt_of
from starloom.feed.layout import NUMBERS, groups_of
from starloom.jit import Array, kernel
from starloom.spec.features import IdFeature, ListFeature, SequenceFeature
from starloom.spec.job import Spec
from starloom.storage.blocks import Columns
from starloom.training.reader import BadValueError, Rows

LABELS, WEIGHTS, USERS = "labels", "weights", "users"

_NO_NUMBER = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"])
_TRUTH = pa.array(["false", "true"])


class Decoder:
    """Decodes the columns that one purpose needs, and no others."""

    def __init__(self, spec: Spec, purpose: Literal["train", "evaluate", "predict", "scale"]) -> None:
        self._spec, self._groups = spec, [] if purpose == "scale" else groups_of(spec)
        self._labelled = purpose in ("train", "evaluate")
        self._user = spec.data.user if purpose == "evaluate" else None
        self._salts = {f.name: salt_of(f.table_name) for f in spec.features.ids}
        names = [f.source for f in (spec.features.numeric if purpose == "scale" else spec.features.all)]
        names += filter(None, [*spec.data.label, spec.data.weight, self._user] if self._labelled else [])
        self.columns = Columns(
            list(dict.fromkeys(names)), frozenset(f.source for f in spec.features.categorical)
        )

    def __call__(self, batch: pa.RecordBatch) -> Rows:
        rows: Rows = {NUMBERS: self._numeric(batch)}
        for group in self._groups:
            if feature := group.bag or group.sequence:
                rows[group.name] = self._lists(batch, feature)
            else:
                rows[group.name] = _side_by_side([self._ids(batch, f) for f in group.features])
        if self._labelled:
            labels = [_label(batch, name, loss.kind) for name, loss in self._spec.losses.items()]
            rows[LABELS] = np.stack(labels, axis=1, dtype=np.float32)
            rows[WEIGHTS] = _weights(batch, self._spec.data.weight)
        if self._user:
            rows[USERS] = self._ids(batch, IdFeature(name=self._user))
        return rows

    def _numeric(self, batch: pa.RecordBatch) -> Array:
        """The numeric features, in float64 so that timestamps keep their seconds. NaN is missing."""
        columns = [_numbers(batch, f.source, "number").view(np.uint64) for f in self._spec.features.numeric]
        return _side_by_side(columns).view(np.float64) if columns else np.empty((batch.num_rows, 0))

    def _ids(self, batch: pa.RecordBatch, feature: IdFeature) -> Array:
        with _naming(f'id "{feature.source}"', "one id a row. Lists go under multi_valued or sequence"):
            return keys_of(batch.column(feature.source), self._salts.get(feature.name, np.uint64(0)))

    def _lists(self, batch: pa.RecordBatch, feature: ListFeature) -> pa.Array:
        column = _plain(batch.column(feature.source))
        with _naming(f'"{feature.source}"', "lists of ids, or text and the feature's `separator`"):
            if pa.types.is_null(column.type):
                column = column.cast(pa.list_(pa.string()))
            elif feature.separator and not pa.types.is_nested(column.type):
                column = pc.split_pattern(column.cast(pa.string()), feature.separator)
            elif not hasattr(column.type, "value_type"):
                raise TypeError(column.type)
            ends = np.cumsum(pc.list_value_length(column).fill_null(0).to_numpy())
            try:
                keys = keys_of(column.flatten(), self._salts[feature.name])
            except BadValueError as error:
                raise BadValueError(int(np.searchsorted(ends, error.row, "right")), str(error)) from None
        most = feature.max_length if isinstance(feature, SequenceFeature) else len(keys)
        return pa.LargeListArray.from_arrays(*_keep_last(keys, ends, most))


@contextmanager
def _naming(what: str, expected: str) -> Iterator[None]:
    try:
        yield
    except BadValueError as error:
        raise BadValueError(error.row, f"{what} {error}") from None
    except (TypeError, pa.ArrowNotImplementedError) as error:
        raise BadValueError(0, f"{what} has type {error}; expected {expected}.") from None


def _plain(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _numbers(batch: pa.RecordBatch, name: str, role: str, expected: str = "a number") -> Array:
    column = _plain(batch.column(name))
    with _naming(f'{role} "{name}"', expected):
        if is_text(column.type):
            column = _parse_numbers(column.cast(pa.string()), expected)
        elif pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            column = column.cast(pa.timestamp("s"), safe=False).cast(pa.int64())
        elif pa.types.is_nested(column.type):
            raise TypeError(column.type)
        numbers: Array = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return numbers


def _parse_numbers(text: pa.Array, expected: str) -> pa.Array:
    words = pc.ascii_lower(pc.ascii_trim_whitespace(text))
    truth = pc.index_in(words, _TRUTH)
    digits = pc.if_else(pc.or_(pc.is_in(words, _NO_NUMBER), truth.is_valid()), None, words)
    try:
        return pc.coalesce(digits.cast(pa.float64()), truth.cast(pa.float64()))
    except pa.ArrowInvalid:
        row = _first_failure(lambda count: digits[:count].cast(pa.float64()), len(digits))
        raise BadValueError(row, f'is "{text[row].as_py()[:80]}"; expected {expected}.') from None


def _first_failure(convert: Callable[[int], object], rows: int) -> int:
    """Arrow does not say which row it refused, so halve the rows until one is left."""
    good, bad = 0, rows
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            convert(middle)
            good = middle
        except pa.ArrowInvalid:
            bad = middle
    return good


def _label(batch: pa.RecordBatch, name: str, kind: str) -> Array:
    expected = "0/1 or true/false" if kind == "binary" else "a finite number"
    values = _numbers(batch, name, "label", expected)
    good = (values == 0) | (values == 1) if kind == "binary" else _fits_float32(values)
    _require(good, values, f'label "{name}"', expected)
    return values


def _weights(batch: pa.RecordBatch, name: str | None) -> Array:
    if name is None:
        return np.ones(batch.num_rows, np.float32)
    values = _numbers(batch, name, "weight")
    _require(_fits_float32(values) & (values >= 0), values, f'weight "{name}"', "a finite number, 0 or more")
    return values.astype(np.float32)


def _fits_float32(values: Array) -> Array:
    return np.abs(values) <= float(np.finfo(np.float32).max)


def _require(good: Array, values: Array, what: str, expected: str) -> None:
    if not good.all():
        row = int(good.argmin())
        found = "missing" if np.isnan(values[row]) else f"{values[row]:g}"
        raise BadValueError(row, f"{what} is {found}; expected {expected}.")


def _side_by_side(columns: list[Array]) -> Array:
    """Rows are shuffled, so each row's values should lie together."""
    return _transpose(np.stack(columns))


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
    """The offsets and keys of the lists without their missing ids, cut to the last `most`."""
    offsets, kept = np.zeros(len(ends) + 1, np.int64), np.empty_like(keys)
    start = count = 0
    for row, end in enumerate(ends):
        excess = -most
        for i in range(start, end):
            excess += keys[i] != MISSING
        for i in range(start, end):
            if keys[i] != MISSING:
                excess -= 1
                if excess < 0:
                    kept[count] = keys[i]
                    count += 1
        offsets[row + 1], start = count, end
    return offsets, kept[:count].copy()
