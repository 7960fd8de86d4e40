"""One id is one key, however it is stored."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from starloom.feed.keys import keys_of, salt_of
from starloom.training.reader import BadValueError

SALT = salt_of("item")


def keys(values, kind=None):
    return keys_of(pa.array(values, kind), SALT).tolist()


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        *(
            (42, kind)
            for kind in (pa.int8(), pa.uint16(), pa.int64(), pa.uint64(), pa.float32(), pa.float64())
        ),
        *(("42", kind) for kind in (pa.string(), pa.large_string(), pa.string_view())),
        ("42", pa.dictionary(pa.int8(), pa.string())),
        (b"42", pa.binary()),
        (b"42", pa.binary(2)),
        ("42.0", None),
        (" 42 ", None),
        (Decimal("42.00"), None),
    ],
)
def test_every_way_to_store_an_id_gives_one_key_and_a_null_gives_none(value, kind):
    assert keys([value, None], kind) == [keys([42])[0], 0]


def test_different_ids_have_different_keys():
    ids = ["42", "042", "-42", "+42", "42.", "42.5", "4 2", "4e1", "0", "00", "-", ".0", "a", "A", "a\0"]
    ids += [str(2**64 - 42), str(2**64 + 42), "x" * 8, "x" * 9, "x" * 16, "true", "1"]
    assert len(set(keys(ids)) - {0}) == len(ids)


def test_empty_text_and_nan_are_missing():
    assert keys(["", "  "]) + keys([float("nan")]) + keys([None]) == [0] * 4


def test_fractions_and_booleans_match_their_text():
    assert keys([1.5, -0.0]) == keys(["1.5", "0"])
    assert keys([True, False]) == keys(["True", "FALSE"]) == keys(["true", "false"])


@given(st.integers(-(2**63), 2**64 - 1))
def test_an_integer_matches_its_digits(number):
    assert keys([number], pa.int64() if number < 0 else pa.uint64()) * 2 == keys([str(number), f"{number}.0"])


@given(st.lists(st.none() | st.text(max_size=20), min_size=1, max_size=20), st.integers(0, 5))
def test_a_key_does_not_depend_on_its_neighbours(texts, start):
    alone = [keys([text], pa.string())[0] for text in texts][start:]
    array = pa.array(texts, pa.string())
    assert keys_of(array[start:], SALT).tolist() == alone
    assert keys_of(array.dictionary_encode()[start:], SALT).tolist() == alone


def test_a_float_that_has_lost_digits_is_refused():
    with pytest.raises(BadValueError, match="too large") as refusal:
        keys([1.0, float(2**53)])
    assert refusal.value.row == 1


def test_a_million_similar_ids_do_not_collide_and_spread_evenly():
    found = keys_of(pa.array(np.char.add("user-", np.arange(10**6).astype(str))), SALT)
    assert len(np.unique(found)) == 10**6
    for bits in (found >> np.uint64(56), found & np.uint64(255)):
        assert np.bincount(bits.astype(int)).std() < 1.2 * (10**6 / 256) ** 0.5


def test_keys_never_change_because_stored_tables_depend_on_them():
    assert keys(["42", "-7", "042", "a longer id than eight bytes"]) == [
        14061463237125862821,
        2197397869306056960,
        16582342983692210107,
        11124312009395903963,
    ]
