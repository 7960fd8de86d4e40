"""libsvm, `label index:value ...`, and libffm, `label field:index:value ...`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from starloom.jit import Array, inline, kernel
from starloom.spec.data import MAX_COLUMNS
from starloom.storage.formats.base import Columns
from starloom.storage.formats.lines import LineFormat, cut_lines
from starloom.storage.formats.records import BadRecordError, Cut, Records
from starloom.storage.formats.sparse import column_of, grouped, texts_of

_U = np.uint64
_SPACE, _COLON, _HASH, _ZERO = b" :#0"
_QID = tuple(b"qid:")
#: In place of a field's number.
_LABEL, _QUERY = MAX_COLUMNS, MAX_COLUMNS + 1
_NUMBERED = re.compile(r"(field|value)_(0|[1-9][0-9]{0,17})")


class _Items(NamedTuple):
    rows: Array
    fields: Array
    indices: Array
    values: Array


class Libsvm(LineFormat):
    """The columns are `label`, `qid`, the lists `indices` and `values`, and `value_N` for index N."""

    title = "libsvm"
    is_sparse = True
    has_fields: ClassVar[bool] = False

    def names(self) -> Iterator[list[str]]:
        """An index or field that no row has is zero or missing, and not a mistake."""
        kinds = ("field", "value") if self.has_fields else ("value",)
        asked = [n for n in self.reading.names if (found := _NUMBERED.fullmatch(n)) and found[1] in kinds]
        for records in self.stretches():
            fields = [_LABEL]
            with suppress(BadRecordError):
                fields = np.flatnonzero(np.bincount(self._items(records).fields)).tolist()
            named = [name for name, field in (("label", _LABEL), ("qid", _QUERY)) if field in fields]
            numbered = [f"{kind}_{f}" for kind in kinds for f in fields if f < _LABEL and self.has_fields]
            yield [*named, "indices", "values", *numbered, *asked]

    def cut(self, content: Array, at_end: bool) -> Cut:
        return cut_lines(content, at_end, comment="#")

    def parse(self, records: Records, columns: Columns) -> pa.RecordBatch:
        items = self._items(records)
        of_field = grouped(items.fields)
        numbers = sorted({int(found[2]) for found in map(_NUMBERED.fullmatch, columns.names) if found})
        if numbers and not self.has_fields:
            of_index = grouped(_places_among(np.array(numbers, _U), items.indices, items.fields))

        def column(name: str) -> pa.Array:
            kind, _, number = name.partition("_")
            if name in ("label", "qid"):
                chosen = of_field(_LABEL if name == "label" else _QUERY)
            elif name in ("indices", "values"):
                chosen = np.flatnonzero(items.fields < _LABEL)
            elif not _NUMBERED.fullmatch(name):
                return pa.nulls(records.count)
            elif self.has_fields:
                chosen = of_field(int(number) if int(number) < _LABEL else _QUERY + 1)
            else:
                chosen = of_index(numbers.index(int(number)))
                return pa.array(np.bincount(items.rows[chosen], items.values[chosen], records.count))
            source = items.indices if kind in ("qid", "indices", "field") else items.values
            as_lists = name in columns.lists or name in ("indices", "values")
            return column_of(pa.array(source[chosen]), items.rows[chosen], records.count, as_lists=as_lists)

        return pa.record_batch({name: column(name) for name in columns.names})

    def _items(self, records: Records) -> _Items:
        wrong_at, rows, fields, indices, offsets, text = _split(
            records.content, records.places_R3, self.has_fields
        )
        shape = "field:index:value" if self.has_fields else "index:value"
        if wrong_at >= 0:
            item = records.content[wrong_at : wrong_at + 60].tobytes().split()[0].decode(errors="replace")
            limit = f", with a field below {MAX_COLUMNS:,}" if self.has_fields else ""
            raise BadRecordError(f'"{item}" is not {shape}{limit}.')
        try:
            return _Items(rows, fields, indices, texts_of(offsets, text).cast(pa.float64()).to_numpy())
        except pa.ArrowInvalid as error:
            raise BadRecordError(f"a label or a value is not a number: {error}.") from None


class Libffm(Libsvm):
    """Here `field_N` and `value_N` hold the indices and values of field N."""

    title = "libffm"
    has_fields = True


@kernel
def _places_among(numbers: Array, indices: Array, fields: Array) -> Array:
    """Where each item's index is among the sorted numbers, or one past them."""
    places, guess = np.empty(len(indices), np.int32), 0
    for i, index in enumerate(indices):
        # Indices rise along a line, so the next number is the likeliest.
        if guess >= len(numbers) or numbers[guess] != index:
            guess = min(np.searchsorted(numbers, index), len(numbers) - 1)
        is_wanted = numbers[guess] == index and fields[i] < _LABEL
        places[i], guess = guess if is_wanted else len(numbers), guess + is_wanted
    return places


@inline
def _integer(text: Array, at: int, stop: int) -> tuple[np.uint64, int]:
    """A whole number, and where it ends. One that has no digits, or too many, ends at -1."""
    value, start = _U(0), at + 0
    while at < stop and _U(text[_U(at)]) - _U(_ZERO) < 10:
        digit = _U(text[_U(at)]) - _U(_ZERO)
        if at - start > 18 and value > (~_U(0) - digit) // _U(10):
            return value, -1
        value, at = value * _U(10) + digit, at + 1
    return value, at if at > start else -1


@kernel
def _split(text: Array, places: Array, has_fields: bool) -> tuple[int, Array, Array, Array, Array, Array]:
    """Where the first wrong item starts, or -1. Then each item's row, field, index and value as text."""
    size = places[-1, 1] - places[0, 0]
    most = size // 2 + 1
    rows, fields, indices = np.empty(most, np.int32), np.empty(most, np.int32), np.empty(most, _U)
    offsets, values = np.empty(most + 1, np.int32), np.empty(size + 1, np.uint8)
    count = used = offsets[0] = 0
    for row in range(len(places)):
        at, stop, is_first = places[row, 0] + 0, places[row, 1] + 0, True
        while at < stop and text[_U(at)] != _HASH:
            if text[_U(at)] <= _SPACE:
                at += 1
                continue
            start, field = at, _U(0)
            index, end = _integer(text, at, stop)
            is_item = 0 <= end < stop and text[_U(end)] == _COLON
            if is_item and has_fields:
                field = index
                index, end = _integer(text, end + 1, stop)
                is_item = 0 <= end < stop and text[_U(end)] == _COLON and field < _LABEL
                is_first = False
            if is_item:
                at = end + 1
            elif at + 4 < stop and (text[at], text[at + 1], text[at + 2], text[at + 3]) == _QID:
                field, at = _U(_QUERY), at + 4
                index, end = _integer(text, at, stop)
                is_item = end >= 0
            else:
                field, is_item = _U(_LABEL), is_first
            while at < stop and text[_U(at)] > _SPACE and text[_U(at)] != _HASH:
                is_item &= text[_U(at)] != _COLON
                values[_U(used)] = text[_U(at)]
                used, at = used + 1, at + 1
            if not is_item or used == offsets[count]:
                return start, rows, fields, indices, offsets, values
            rows[count], fields[count], indices[count], offsets[count + 1] = row, field, index, used
            count, is_first = count + 1, False
    return -1, rows[:count], fields[:count], indices[:count], offsets[: count + 1], values[:used]
