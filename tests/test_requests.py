"""The request scanner against a real JSON parser and the decoder of samples."""

import json
from contextlib import suppress

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from starloom.feed.decoding import Decoder
from starloom.serving.requests import RequestDecoder
from starloom.spec.loading import load_spec
from starloom.storage.formats.json_lines import column_of, value_at
from starloom.storage.formats.records import BadRecordError
from starloom.training.source import BadValueError
from tests.support.samples import spec_for

FEATURES = {
    "categorical": ["id", "用户", 'q"', "page.id", "pair"],
    "multi_valued": ["tags"],
    "numeric": ["n", "id2"],
}
SPEC = load_spec(spec_for("x", features=FEATURES, data={"derived": {"pair": "cross(id, id2)"}})).spec
DECODER = RequestDecoder(SPEC)

_TEXT = st.text('ab1-. "\\{}[],:\n用', max_size=5) | st.just("x" * 70)
_ID = st.none() | _TEXT | st.integers(-(2**63), 2**63 - 1) | st.booleans() | st.sampled_from([1.5, 3.0, -0.0])
_ROW = st.fixed_dictionaries(
    {"id": _ID},
    optional={
        **dict.fromkeys(["用户", 'q"'], _ID),
        "page": st.fixed_dictionaries({}, optional={"id": _ID}),
        "tags": st.lists(st.integers(0, 9), max_size=3),
        "n": st.none() | st.floats() | st.integers(-(10**9), 10**9) | st.just("2.5"),
        "id2": st.integers(0, 9),
        "other": st.recursive(
            _ID, lambda inner: st.lists(inner) | st.dictionaries(_TEXT, inner), max_leaves=4
        ),
    },
)
_REQUEST = st.fixed_dictionaries(
    {"candidates": st.lists(_ROW, min_size=1, max_size=3)}, optional={"context": st.none() | _ROW}
)
_STYLE = st.fixed_dictionaries(
    {"ensure_ascii": st.booleans(), "indent": st.sampled_from([None, 1]), "sort_keys": st.booleans()}
)


def by_the_book(bodies):
    rows = [(r.get("context") or {}) | row for r in map(json.loads, bodies) for row in r["candidates"]]
    decoder = Decoder(SPEC, "predict")
    return decoder(
        pa.record_batch({n: column_of([value_at(row, n) for row in rows]) for n in decoder.columns.names})
    )


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_equal(found[name].tolist(), array.tolist())


@settings(max_examples=200)
@given(st.lists(_REQUEST, min_size=1, max_size=3), _STYLE)
def test_requests_decode_as_their_rows_would_however_they_are_written(requests, style):
    bodies = [json.dumps(request, **style).encode() for request in requests]
    assert_same(DECODER(list(map(DECODER.read, bodies))), by_the_book(bodies))


def test_a_damaged_request_is_refused_or_read_as_a_real_parser_reads_it():
    body = json.dumps(
        {"context": {"id": 'a"', "tags": [1, 2]}, "candidates": [{"n": -1.5, "id2": 3}, {"id": None}]}
    ).encode()
    random, refused = np.random.default_rng(0), 0
    for _ in range(3000):
        at = random.integers(len(body) + 1)
        damaged = (
            body[:at]
            + bytes(random.choice(list(b'{}[]",:\\ 0e\0\xff'), random.integers(3)).tolist())
            + body[at + random.choice([0, 1, 2, 999]) :]
        )
        try:
            request = DECODER.read(damaged)
            found = DECODER([request]) if len(request.spans) else None
        except (BadRecordError, BadValueError):
            refused += 1
            continue
        with suppress(ValueError):  # a flaw in a value that no input reads is not looked for
            assert_same(found, by_the_book([damaged]))
    assert 2000 < refused < 2900
