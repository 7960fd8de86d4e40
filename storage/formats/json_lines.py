"""JSON Lines.

Arrow parses quickly, but must be told each column's type: left to guess, it makes floats of large
ids and timestamps of dates. The types come from a few of the lines. Where the rest do not keep to
them, Python's own parser takes over for that stretch.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from starloom.jit import Array
from starloom.storage.formats.base import Columns
from starloom.storage.formats.lines import NOT_UTF8, LineFormat, cut_lines
from starloom.storage.formats.records import BadRecordError, Cut, Records

_SAMPLED_LINES = 16
_MAX_DEPTH = 64
_UNCONVERTIBLE = (pa.ArrowException, OverflowError, UnicodeError)


class JsonLines(LineFormat):
    title = "JSON Lines"
    is_sparse = True

    def names(self) -> Iterator[list[str]]:
        for records in self.stretches():
            # The first lines nearly always have all that is looked for.
            for numbers in (range(records.count)[:_SAMPLED_LINES], range(records.count)[_SAMPLED_LINES:]):
                found: dict[str, None] = {}
                for number in numbers:
                    with suppress(BadRecordError):
                        found |= dict.fromkeys(_dotted(_load(records.record(number))))
                yield list(found)

    def cut(self, content: Array, at_end: bool) -> Cut:
        return cut_lines(content, at_end)

    def parse(self, records: Records, columns: Columns) -> pa.RecordBatch:
        return parse(records, columns)


def parse(records: Records, columns: Columns) -> pa.RecordBatch:
    with suppress(*_UNCONVERTIBLE):
        if (batch := _parse_with_arrow(records, columns)) is not None:
            return batch
    rows = [_load(records.record(number)) for number in range(records.count)]
    return pa.record_batch({name: column_of([value_at(row, name) for row in rows]) for name in columns.names})


def _parse_with_arrow(records: Records, columns: Columns) -> pa.RecordBatch | None:
    sample = [
        _load(records.record(i)) for i in range(0, records.count, max(256, records.count // _SAMPLED_LINES))
    ]
    tree: dict[str, Any] = {}
    paths = {}
    for name in columns.names:
        rows = (
            sample if any(_is_telling(value_at(row, name)) for row in sample) else _rows_with(name, records)
        )
        kind = column_of([value_at(row, name) for row in rows]).type
        if name in columns.numbers:
            kind = _as_floats(kind)
        paths[name] = [name] if any(name in row for row in rows) else name.split(".")
        if not rows and "." in name:
            tree[name] = kind  # so that Arrow objects if the whole name is a key after all
        branch = tree
        for key in paths[name][:-1]:
            if not isinstance(branch := branch.setdefault(key, {}), dict):
                return None
        if isinstance(branch.setdefault(paths[name][-1], kind), dict):
            return None
    text = records.text()
    table = pyarrow.json.read_json(
        pa.BufferReader(text),
        pyarrow.json.ReadOptions(use_threads=False, block_size=text.size + 1),
        pyarrow.json.ParseOptions(
            explicit_schema=pa.schema(_struct(tree)), unexpected_field_behavior="ignore"
        ),
    )
    if len(table) != records.count:
        return None
    [batch] = table.combine_chunks().to_batches()
    found = {
        name: pc.struct_field(batch[top], rest) if rest else batch[top]
        for name, (top, *rest) in paths.items()
    }
    return (
        None
        if any(_may_be_rounded(found[n]) for n in found.keys() - columns.numbers)
        else pa.record_batch(found)
    )


def _rows_with(name: str, records: Records) -> list[dict[str, Any]]:
    """The first row that seems to have a value for a rare column."""
    key = re.escape(json.dumps(name.rpartition(".")[2], ensure_ascii=False)[1:].encode())
    starts = records.places_R3[:, 0]
    value = re.compile(key + rb"\s*:\s*(?!\s|null|\[\s*\])")
    found = value.search(records.content.data, starts[0], records.places_R3[-1, 1])
    return [_load(records.record(int(np.searchsorted(starts, found.start(), "right")) - 1))] if found else []


def _is_telling(value: Any) -> bool:
    return value is not None and value != []


def _struct(tree: dict[str, Any]) -> pa.StructType:
    return pa.struct([(key, _struct(kind) if isinstance(kind, dict) else kind) for key, kind in tree.items()])


def _as_floats(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_as_floats(kind.value_type))
    return pa.float64() if pa.types.is_integer(kind) else kind


def _may_be_rounded(column: pa.Array) -> bool:
    if pa.types.is_list(column.type):
        return _may_be_rounded(column.flatten())
    return pa.types.is_floating(column.type) and (pc.max(pc.abs(column)).as_py() or 0) >= 2**53


def _load(line: bytes) -> dict[str, Any]:
    try:
        row = json.loads(line.decode())
        if line.count(b"{") + line.count(b"[") > _MAX_DEPTH and _is_deeper(row, _MAX_DEPTH):
            raise RecursionError(f"it nests more than {_MAX_DEPTH} deep")
    except UnicodeDecodeError:
        raise BadRecordError(NOT_UTF8) from None
    except (ValueError, RecursionError) as error:
        reason = (
            f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        )
        raise BadRecordError(
            f"this is not one whole JSON object ({reason}). Write one on each line."
        ) from None
    if not isinstance(row, dict):
        raise BadRecordError("this is not a JSON object. Write one on each line, without a list around them.")
    return row


def _is_deeper(value: Any, most: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return most < 0 or any(_is_deeper(each, most - 1) for each in inner)


def value_at(row: Any, name: str) -> Any:
    if not isinstance(row, dict):
        return None
    outer, dot, inner = name.partition(".")
    return row[name] if name in row else value_at(row.get(outer), inner) if dot else None


def _dotted(row: dict[str, Any]) -> Iterator[str]:
    for key, value in row.items():
        yield from (f"{key}.{inner}" for inner in _dotted(value)) if isinstance(value, dict) else [key]


def column_of(values: Sequence[Any]) -> pa.Array:
    """In a type that holds every value exactly, which for a mixture is text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {list}:
        offsets = np.cumsum([0, *(len(value or ()) for value in values)], dtype=np.int32)
        return pa.ListArray.from_arrays(
            offsets, column_of([item for value in values for item in value or ()])
        )
    if len(kinds) > 1 and kinds & {list, dict}:
        # As text, a list would pass for an id in some company and be refused in another.
        raise BadRecordError("a list holds lists or objects beside single values.")
    if len(kinds) < 2 or kinds == {int, float}:
        for kind in (None, pa.uint64()) if kinds == {int} else (None,):
            with suppress(*_UNCONVERTIBLE):
                return pa.array(values, kind)
    texts = (v if v is None or isinstance(v, str) else json.dumps(v) if v == v else None for v in values)
    return pa.array([text and text.encode(errors="replace") for text in texts], pa.string())
