"""Turning ids into 64-bit keys. Training and prediction share this one encoder.

One id is one key however it is stored: 42, 42.0, "42" and "42.0" are the same, and "042" is
another. Stored tables are addressed by these keys, so nothing here may change a key's value.
"""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from starloom.jit import Array, inline, kernel, load_word
from starloom.training.source import BadValueError

#: The key of a null or empty id.
MISSING = np.uint64(0)

_U = np.uint64
_GOLDEN = _U(0x9E3779B97F4A7C15)
_ZERO, _MINUS, _POINT, _SPACE = b"0-. "
#: Set in every ASCII letter, and in no digit, sign or point.
_LETTER_BITS = _U(0x4040404040404040)
_LOWER_CASE = _U(0x2020202020)
_TRUE, _FALSE = (_U(int.from_bytes(word, "little")) for word in (b"true", b"false"))


def salt_of(table: str) -> np.uint64:
    """Keeps apart the ids of tables that are stored together."""
    return _U(int.from_bytes(hashlib.sha256(table.encode()).digest()[:8], "little"))


def keys_of(ids: pa.Array, salt: np.uint64) -> Array:
    """The key of each id. Raises `TypeError` for a column that cannot hold ids."""
    kind = ids.type
    if pa.types.is_dictionary(kind):
        known = np.append(keys_of(ids.dictionary, salt), MISSING)
        places = ids.indices.cast(pa.int32()).fill_null(len(known) - 1) if ids.null_count else ids.indices
        return np.asarray(known.take(places.to_numpy()))
    if pa.types.is_integer(kind):
        keys = _keys_of_integers((ids.fill_null(0) if ids.null_count else ids).to_numpy(), salt)
        if ids.null_count:
            keys[ids.is_null().to_numpy(zero_copy_only=False)] = MISSING
        return keys
    if pa.types.is_floating(kind):
        return _keys_of_floats(ids, salt)
    if pa.types.is_nested(kind):
        raise TypeError(kind)
    ids = ids if is_text(kind) else ids.cast(pa.string())
    return keys_of_columns(ids.cast(pa.binary()), np.array([salt], _U)).reshape(-1)


def keys_of_columns(ids: pa.Array, salts: Array) -> Array:
    """For columns of text that are equally long and laid end to end. Gives [column, row]."""
    ids = ids.fill_null(b"") if ids.null_count else ids
    _, offsets, content = ids.buffers()
    bounds = np.frombuffer(memoryview(offsets).toreadonly(), np.int32, len(ids) + 1, 4 * ids.offset)
    return _hash_texts(bounds, np.frombuffer(memoryview(content or b"").toreadonly(), np.uint8), salts)


def is_text(kind: pa.DataType) -> bool:
    return not pa.types.is_nested(kind) and any(word in str(kind) for word in ("string", "binary"))


def _keys_of_integers(numbers: Array, salt: np.uint64) -> Array:
    is_signed = numbers.dtype.kind == "i"
    return _hash_integers(numbers.astype(np.int64 if is_signed else _U).view(_U), is_signed, salt)


def _keys_of_floats(ids: pa.Array, salt: np.uint64) -> Array:
    numbers = ids.to_numpy(zero_copy_only=False)
    inexact = np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
    if inexact.any():
        row = int(inexact.argmax())
        raise BadValueError(
            row,
            f"is {numbers[row]}, a float too large to have kept all its digits. "
            "Store ids as integers or text.",
        )
    whole = numbers == np.floor(numbers)
    keys = _keys_of_integers(np.where(whole, numbers, 0).astype(np.int64), salt)
    if not whole.all():
        others = pa.array(numbers[~whole], from_pandas=True)
        keys[~whole] = keys_of(pc.cast(others, pa.string()), salt)
    return keys


@inline
def mix(bits: np.uint64) -> np.uint64:
    """The finaliser of SplitMix64: a bijection in which every bit depends on every other."""
    bits = (bits ^ (bits >> _U(30))) * _U(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> _U(27))) * _U(0x94D049BB133111EB)
    return bits ^ (bits >> _U(31))


@kernel
def crossed(first: Array, second: Array) -> Array:
    """One key for each ordered pair, which is missing if either is."""
    keys = np.zeros(len(first), _U)
    for i in range(len(keys)):
        if first[i] != MISSING and second[i] != MISSING:
            keys[i] = max(mix(mix(first[i] + _GOLDEN) ^ second[i]), _U(1))
    return keys


@inline
def _integer_key(magnitude: np.uint64, negative: bool, salt: np.uint64) -> np.uint64:
    return max(mix(magnitude ^ (~salt * _GOLDEN if negative and magnitude else salt)), _U(1))


@kernel
def _hash_integers(bits: Array, is_signed: bool, salt: np.uint64) -> Array:
    keys = np.empty(len(bits), _U)
    for i in range(len(bits)):
        negative = is_signed and bool(np.int64(bits[i]) < 0)
        keys[i] = _integer_key(_U(0) - bits[i] if negative else bits[i], negative, salt)
    return keys


@inline
def _parse_integer(text: Array, start: int, stop: int) -> tuple[bool, np.uint64]:
    """Read digits written as a program would write them, allowing the ".0" that pandas adds."""
    value, at = _U(0), start
    while at < stop and _U(text[_U(at)]) - _U(_ZERO) < 10:
        value = value * _U(10) + _U(text[_U(at)]) - _U(_ZERO)
        at += 1
    digits = at - start
    if at + 1 < stop and text[_U(at)] == _POINT:
        at += 1
        while at < stop and text[_U(at)] == _ZERO:
            at += 1
    if at < stop or digits == 0 or (digits > 1 and text[start] == _ZERO):
        return False, value
    # Twenty digits that overflow wrap round to a value of fewer.
    fits = digits < 20 or (digits == 20 and text[start] == _ZERO + 1 and value >= _U(10**19))
    return bool(fits), value


@inline
def _word_at(text: Array, start: int, stop: int) -> np.uint64:
    """Up to eight bytes, the first lowest."""
    if start + 8 <= len(text):
        return load_word(text, start) & (~_U(0) >> _U(8 * max(0, start + 8 - stop)))
    word = _U(0)
    for at in range(start, stop):
        word |= _U(text[_U(at)]) << _U(8 * (at - start))
    return word


@kernel
def _hash_texts(bounds: Array, text: Array, salts: Array) -> Array:
    keys = np.zeros((len(salts), (len(bounds) - 1) // len(salts)), _U)
    for column, salt in enumerate(salts):
        _hash_column(bounds[column * keys.shape[1] :], text, salt, keys[column])
    return keys


@inline
def _hash_column(bounds: Array, text: Array, salt: np.uint64, keys: Array) -> None:
    for i in range(len(keys)):
        start, stop = bounds[i] + 0, bounds[i + 1] + 0  # as 64 bits
        while start < stop and text[_U(start)] == _SPACE:
            start += 1
        while start < stop and text[_U(stop - 1)] == _SPACE:
            stop -= 1
        if start == stop:
            continue
        length, word = stop - start, _word_at(text, start, stop)
        if not word & _LETTER_BITS:
            negative = text[_U(start)] == _MINUS
            is_integer, magnitude = _parse_integer(text, start + negative, stop)
            if is_integer:
                keys[i] = _integer_key(magnitude, negative, salt)
                continue
        # Arrow, pandas and spreadsheets each spell booleans in their own case.
        if length == 4 and word | _LOWER_CASE >> _U(8) == _TRUE:
            word = _TRUE
        elif length == 5 and word | _LOWER_CASE == _FALSE:
            word = _FALSE
        key = mix((salt + _U(length) * _GOLDEN) ^ word)
        while stop - start > 8:
            start += 8
            key = mix(key ^ _word_at(text, start, stop))
        keys[i] = max(key, _U(1))
