"""Decoding tf.Example messages into columns.

In protobuf's terms, an Example's field 1 holds entries (1) of a name (1) and a Feature (2). A
Feature holds a list of bytes (1), floats (2) or integers (3), whose values are field 1, packed or not.
"""

import numpy as np
import pyarrow as pa

from starloom.jit import Array, inline, kernel
from starloom.spec.data import MAX_COLUMNS
from starloom.storage.formats.records import BadRecordError, Records
from starloom.storage.formats.sparse import column_of, grouped, texts_of

_U = np.uint64
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_BYTES, _FLOATS, _INTEGERS = 1, 2, 3
_FIRST, _SECOND = 1 << 3 | _SIZED, 2 << 3 | _SIZED
_SLOTS = 2**15
_NOT_EXAMPLE = f"this is not a tf.Example, or it has more than {MAX_COLUMNS:,} features."


class Examples:
    def __init__(self, records: Records) -> None:
        self._records = records
        is_good, spans, self._lists_L5 = _index(records.content, records.places_R3)
        if not is_good:
            raise BadRecordError(_NOT_EXAMPLE)
        spelled = (
            records.content[start:stop].tobytes().decode(errors="replace") for start, stop in spans.tolist()
        )
        self.names = {name: number for number, name in enumerate(spelled)}
        self._of_name = grouped(self._lists_L5[:, 0])

    def column(self, name: str, *, as_lists: bool) -> pa.Array:
        lists = self._lists_L5[self._of_name(self.names.get(name, MAX_COLUMNS))]
        if not len(lists):
            return pa.nulls(self._records.count)
        is_good, rows, numbers, content = _values(self._records.content, lists)
        if not is_good:
            raise BadRecordError(_NOT_EXAMPLE)
        if (kind := lists[0, 2]) == _BYTES:
            values = texts_of(np.concatenate([[0], numbers]).astype(np.int32), content)
        else:
            values = pa.array(content.view("<f4") if kind == _FLOATS else numbers)
        return column_of(values, rows, self._records.count, as_lists=as_lists)


@inline
def _varint(content: Array, at: int, stop: int) -> tuple[int, int]:
    """A number, and where it ends. One that is broken ends past `stop`."""
    value, shift = _U(0), _U(0)
    while at < stop and shift < 70:
        byte = _U(content[_U(at)])
        value, shift, at = value | (byte & _U(0x7F)) << shift, shift + _U(7), at + 1
        if byte < 0x80:
            return np.int64(value), at  # type: ignore[return-value]
    return 0, stop + 1


@inline
def _field(content: Array, at: int, stop: int) -> tuple[int, int, int]:
    """A field's tag, and the start and end of its value. One that is broken ends past `stop`."""
    tag, start = _varint(content, at, stop)
    wire = tag & 7
    if wire == _SIZED:
        size, start = _varint(content, start, stop)
        return tag, start, start + size if 0 <= size <= stop else stop + 1
    if wire == _VARINT:
        return tag, start, _varint(content, start, stop)[1]
    return tag, start, start + 4 if wire == _FIXED32 else start + 8 if wire == _FIXED64 else stop + 1


@inline
def _entry(content: Array, at: int, stop: int) -> tuple[int, int, int, int, int]:
    """The start and end of a feature's name, its kind or -1 if broken, and the start and end of its list."""
    name_start = name_stop = kind = list_start = list_stop = 0
    while at < stop:
        tag, start, at = _field(content, at, stop)
        if tag == _FIRST:
            name_start, name_stop = start, at
        elif tag == _SECOND and start < at <= stop:
            tag, list_start, list_stop = _field(content, start, at)
            kind = tag >> 3 if list_stop <= at and _BYTES <= tag >> 3 <= _INTEGERS else -1
    return name_start, name_stop, kind if at == stop else -1, list_start, list_stop


@inline
def _slot_of(content: Array, start: int, stop: int, slots: Array, spans: Array) -> int:
    """Where a name is in the table of those seen, or would be."""
    slot = 0
    for at in range(start, stop):
        slot = (slot * 257 + content[_U(at)]) & (_SLOTS - 1)
    while slots[slot] >= 0:
        known = slots[slot]
        other, same = spans[known, 0], spans[known, 1] - spans[known, 0] == stop - start
        for i in range(stop - start if same else 0):
            same &= content[_U(start + i)] == content[_U(other + i)]
        if same:
            break
        slot = (slot + 1) & (_SLOTS - 1)
    return slot


@kernel
def _index(content: Array, places: Array) -> tuple[bool, Array, Array]:
    """Whether all is well; each name's span; and each list's name, row, kind, start and end."""
    slots, spans = np.full(_SLOTS, -1, np.int16), np.empty((MAX_COLUMNS, 2), np.int32)
    lists = np.empty(((places[-1, 1] - places[0, 0]) // 6 + 1, 5), np.int32)
    names = count = 0
    for row in range(len(places)):
        outer, record_stop = places[row, 0] + 0, places[row, 1] + 0
        while outer < record_stop:
            tag, at, outer = _field(content, outer, record_stop)
            if outer > record_stop:
                return False, spans, lists
            while tag == _FIRST and at < outer:
                inner_tag, start, at = _field(content, at, outer)
                if at > outer or inner_tag != _FIRST:
                    return False, spans, lists
                name_start, name_stop, kind, list_start, list_stop = _entry(content, start, at)
                if kind < 0:
                    return False, spans, lists
                slot = _slot_of(content, name_start, name_stop, slots, spans)
                if slots[slot] < 0:
                    if names == MAX_COLUMNS:
                        return False, spans, lists
                    slots[slot], spans[names, 0], spans[names, 1] = names, name_start, name_stop
                    names += 1
                if list_start < list_stop:
                    lists[count] = slots[slot] + 0, row, kind, list_start, list_stop
                    count += 1
    return True, spans[:names], lists[:count]


@kernel
def _values(content: Array, lists: Array) -> tuple[bool, Array, Array, Array]:
    """Whether all is well; each value's row; the integers or where each text ends; and the bytes."""
    most, kind = (lists[:, 4] - lists[:, 3]).sum(), lists[0, 2]
    rows, numbers, copied = np.empty(most, np.int32), np.empty(most, np.int64), np.empty(most, np.uint8)
    count = used = 0
    for i in range(len(lists)):
        at, stop, before = lists[i, 3] + 0, lists[i, 4] + 0, count
        while at < stop:
            _, start, at = _field(content, at, stop)
            # Kinds may differ between records, which halving then parses apart.
            if at > stop or lists[i, 2] != kind or (kind == _FLOATS and (at - start) % 4):
                return False, rows, numbers, copied
            if kind == _INTEGERS:
                while start < at:
                    numbers[count], start = _varint(content, start, at)
                    count += 1
                if start > at:
                    return False, rows, numbers, copied
                continue
            for j in range(at - start):
                copied[_U(used + j)] = content[_U(start + j)]
            used += at - start
            numbers[count] = used
            count += 1 if kind == _BYTES else (at - start) // 4
        for j in range(before, count):
            rows[j] = lists[i, 1]
    return True, rows[:count], numbers[:count], copied[:used]
