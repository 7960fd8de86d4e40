"""From requests to decoded rows: one for each candidate, which takes from its context what it lacks.

A batch is so small that its cost is in objects and calls. So all columns of simple ids are decoded as one,
straight from the text, and so are those of simple numbers. The rest go the way of any other samples.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic_core import from_json, to_json

from starloom.errors import TooLargeError
from starloom.feed.decoding import Decoder
from starloom.feed.keys import keys_of_columns, salt_of
from starloom.jit import Array
from starloom.serving.scanning import lay_out, scan
from starloom.spec.job import Spec
from starloom.storage.formats.json_lines import column_of, value_at
from starloom.storage.formats.records import BadRecordError
from starloom.training.reader import Rows

MAX_REQUEST_BYTES = 4 * 2**20
MAX_CANDIDATES = 10_000

_SHAPE = 'write it like {"context": {"user_id": 7}, "candidates": [{"item_id": 1}, {"item_id": 2}]}.'


def check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise TooLargeError(f"a request may hold at most {MAX_REQUEST_BYTES >> 20} MiB.")


class Request(NamedTuple):
    text: bytes
    #: The start and stop of each [candidate, key], or zeros.
    spans: Array
    #: The inputs that it does not name.
    absent: list[str]


class RequestDecoder:
    def __init__(self, spec: Spec) -> None:
        self._decoder, features, data = Decoder(spec, "predict"), spec.features, spec.data
        self._names = self._decoder.columns.names
        # "a.b" may be a key, or "b" within the object "a".
        keys = list(dict.fromkeys([*self._names, *(name.partition(".")[0] for name in self._names)]))
        self._places = {key: place for place, key in enumerate(keys)}
        self._keys = np.frombuffer(b"".join(map(to_json, keys)), np.uint8)
        self._bounds = np.cumsum([0, *(len(to_json(key)) for key in keys)])
        self._ids, self._numbers = (
            [f for f in kind if f.source not in data.derived and "." not in f.source]
            for kind in (features.categorical, features.numeric)
        )
        self._salts = np.array(
            [salt_of(f.table_name) for f in features.categorical if f in self._ids], np.uint64
        )
        self._simple = {
            are_ids: ([f.name for f in kind], np.array([self._places[f.source] for f in kind], int))
            for are_ids, kind in ((True, self._ids), (False, self._numbers))
        }
        others = [f.source for f in features.all if f not in (*self._ids, *self._numbers)]
        self._others = data.stored_columns(*others, *(f.weights for f in features.multi_valued if f.weights))

    def read(self, body: bytes) -> Request:
        check_size(len(body))
        fits, spans = self._scan(body, is_plain=False)
        if not fits or not (body.isascii() or _is_utf8(body)):
            fits, spans = self._scan(body := _plainly(body), is_plain=True)
            assert fits
        absent = []
        if len(spans) and not (is_named := np.asarray(spans[:, :, 1].any(axis=0))).all():
            absent = [
                n
                for n in self._names
                if not is_named[[self._places[n], self._places[n.partition(".")[0]]]].any()
            ]
        # Otherwise what is absent is missing, so that a release with a new feature breaks no client.
        if len(absent) == len(self._names):
            raise BadRecordError(f"this names none of the model's inputs, such as {', '.join(absent[:10])}.")
        return Request(body, spans, absent)

    def blank(self, rows: int) -> Request:
        """One whose candidates have no values."""
        return Request(b"", self._scan(to_json({"candidates": [{}] * rows}), is_plain=True)[1], [])

    def __call__(self, requests: Sequence[Request]) -> Rows:
        text, spans = requests[0].text, requests[0].spans
        if len(requests) > 1:
            starts = np.cumsum([0, *(len(request.text) for request in requests[:-1])], dtype=np.int32)
            text = b"".join(request.text for request in requests)
            spans = np.concatenate(
                [r.spans + (r.spans > 0) * start for r, start in zip(requests, starts, strict=True)]
            )
        known = self._decode_simple(text, spans, are_ids=True)
        known |= self._decode_simple(text, spans, are_ids=False)
        rest = [*self._others, *(f.source for f in (*self._ids, *self._numbers) if f.name not in known)]
        columns = {name: column_of(self._values(text, spans, name)) for name in rest}
        return self._decoder(pa.record_batch(columns or {"": pa.nulls(len(spans))}), known)

    def _scan(self, body: bytes, *, is_plain: bool) -> tuple[bool, Array]:
        return scan(np.frombuffer(body, np.uint8), self._keys, self._bounds, is_plain, MAX_CANDIDATES)

    def _decode_simple(self, text: bytes, spans: Array, *, are_ids: bool) -> dict[str, Array]:
        names, places = self._simple[are_ids]
        if not names:
            return {}
        offsets, content, is_simple = lay_out(np.frombuffer(text, np.uint8), spans, places, are_ids)
        words = pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(content))
        with suppress(pa.ArrowInvalid):
            found = (
                keys_of_columns(words, self._salts)
                if are_ids
                else words.cast(pa.float64()).to_numpy().reshape(len(places), -1)
            )
            return dict(compress(zip(names, found, strict=True), is_simple.tolist()))
        return {}

    def _values(self, text: bytes, spans: Array, name: str) -> list[Any]:
        # A context's value is parsed once.
        distinct, places = np.unique(
            np.ascontiguousarray(spans[:, self._places[name]]).view(np.int64), return_inverse=True
        )
        found = [
            _parse(text[start:stop]) if stop else None
            for start, stop in distinct.view(np.int32).reshape(-1, 2).tolist()
        ]
        values = [found[place] for place in places.reshape(-1).tolist()]
        outer, dot, inner = name.partition(".")
        if not dot:
            return values
        objects = self._values(text, spans, outer)
        return [
            value_at(each, inner) if value is None else value
            for value, each in zip(values, objects, strict=True)
        ]


def _is_utf8(body: bytes) -> bool:
    with suppress(UnicodeDecodeError):
        return bool(body.decode())
    return False


def _parse(text: bytes) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        raise BadRecordError(f"this is not JSON ({error}).") from None


def _plainly(body: bytes) -> bytes:
    """The same request written in the plainest way, or what is wrong with it."""
    given = _parse(body.removeprefix(b"\xef\xbb\xbf"))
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
    return to_json({"context": context, "candidates": candidates})
