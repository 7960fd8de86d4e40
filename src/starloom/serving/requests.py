"""A request is one context and its candidates. Several are turned into one batch of rows."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic_core import from_json

from starloom.errors import TooLargeError
from starloom.storage.formats.json_lines import column_of, value_at
from starloom.storage.formats.records import BadRecordError

MAX_REQUEST_BYTES = 4 * 2**20
MAX_CANDIDATES = 10_000

_SHAPE = 'write it like {"context": {"user_id": 7}, "candidates": [{"item_id": 1}, {"item_id": 2}]}.'


class Request(NamedTuple):
    context: dict[str, Any]
    candidates: list[dict[str, Any]]
    #: The names that any candidate has.
    own_names: set[str]

    def has(self, name: str) -> bool:
        return any(key in self.context or key in self.own_names for key in (name, name.partition(".")[0]))


def check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise TooLargeError(f"a request may hold at most {MAX_REQUEST_BYTES >> 20} MiB.")


def parse(body: bytes) -> Request:
    check_size(len(body))
    try:
        given = from_json(body.removeprefix(b"\xef\xbb\xbf"), cache_strings="keys")
    except ValueError as error:
        raise BadRecordError(f"this is not JSON ({error}).") from None
    if not isinstance(given, dict) or not isinstance(candidates := given.get("candidates"), list):
        raise BadRecordError(f'this has no list of "candidates"; {_SHAPE}')
    if len(candidates) > MAX_CANDIDATES:
        raise TooLargeError(
            f"a request may have {MAX_CANDIDATES:,} candidates, and this has {len(candidates):,}."
        )
    if unknown := given.keys() - {"context", "candidates"}:
        raise BadRecordError(f'the key "{min(unknown)[:80]}" is not known; {_SHAPE}')
    context = {} if given.get("context") is None else given["context"]
    if {type(context), *map(type, candidates)} != {dict}:
        raise BadRecordError(f"the context and each candidate must be an object; {_SHAPE}")
    return Request(context, candidates, set().union(*candidates))


def rows_of(requests: Sequence[Request], names: Sequence[str]) -> pa.RecordBatch:
    """A row for each candidate, which takes from its context what it does not have itself."""
    owners = pa.array(np.repeat(np.arange(len(requests)), [len(request.candidates) for request in requests]))
    own_names = set().union(*(request.own_names for request in requests))

    def column(name: str) -> pa.Array:
        shared = [value_at(request.context, name) for request in requests]
        if name not in own_names and name.partition(".")[0] not in own_names:
            return column_of(shared).take(owners)
        values: list[Any] = []
        for request, fallback in zip(requests, shared, strict=True):
            if "." in name:
                found = map(value_at, request.candidates, repeat(name))
                values += (fallback if value is None else value for value in found)
            else:
                values += map(dict.get, request.candidates, repeat(name), repeat(fallback))
        return column_of(values)

    return pa.record_batch(list(map(column, names)), names=names)
