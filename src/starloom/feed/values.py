"""From an Arrow column of any type to numbers, times and lists. NaN stands for what is missing."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from starloom.feed.keys import is_text
from starloom.jit import Array
from starloom.training.source import BadValueError

MAX_LIST_LENGTH = 100_000

_NO_NUMBER = pa.array(["", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n"])
_TRUTH = pa.array(["false", "no", "true", "yes"])
_A_TIME = 'a time such as 2026-01-31 08:00:00 or seconds since 1970. For others, use time(column, "%Y%m%d")'
_SET_DECIMAL = ' For commas in numbers, set data.format.decimal to "," or ".".'
#: By the decimal mark. The other mark may group thousands.
_NUMBER = {
    mark: rf"^[-+]?([0-9]+|[1-9][0-9]{{0,2}}([{other}][0-9]{{3}})+)([{mark}][0-9]+)?([eE][-+]?[0-9]+)?$"
    for mark, other in (",.", ".,")
}
_ZONED = r"[ T][0-9:.]+(Z|[-+][0-9]{2}(:?[0-9]{2})?)$"


@contextmanager
def naming(what: str, expected: str) -> Iterator[None]:
    """Put the column's name before what is wrong with it."""
    try:
        yield
    except BadValueError as error:
        raise BadValueError(error.row, f"{what} {error}", whole_column=error.whole_column) from None
    except (TypeError, pa.ArrowNotImplementedError) as error:
        raise BadValueError(0, f"{what} has type {error}; expected {expected}.", whole_column=True) from None


def plain(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def is_list(column: pa.Array) -> bool:
    return pa.types.is_nested(column.type) and hasattr(column.type, "value_type")


def check_single(column: pa.Array) -> None:
    """In TFRecord and libffm one row with several values makes a list of the column, so name that row."""
    if is_list(column):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        if lengths.max() > 1 and (lengths == 1).any():
            row = int((lengths > 1).argmax())
            raise BadValueError(row, f"has {lengths[row]} values; expected one.", whole_column=True)
    if pa.types.is_nested(column.type):
        raise TypeError(column.type)


class Locale(NamedTuple):
    """How a file writes its times and numbers."""

    zone: str = "UTC"
    decimal: str | None = None


PLAIN = Locale()


def numbers_of(column: pa.Array, locale: Locale = PLAIN, expected: str = "a number") -> Array:
    """In float64. A time is its seconds since 1970."""
    column = plain(column)
    check_single(column)
    if is_text(column.type):
        column = _parse_numbers(text_of(column), locale, expected)
    elif pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        column = _placed(column, locale.zone).cast(pa.timestamp("s"), safe=False).cast(pa.int64())
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def times_of(column: pa.Array, zone: str, pattern: str | None = None) -> Array:
    """Whole seconds since 1970. A time that names no zone is in `zone`."""
    column = plain(column)
    check_single(column)
    if pattern and not pa.types.is_temporal(column.type):
        words = words_of(text_of(column), lower=False)
        column = _converted(words, lambda some: pc.strptime(some, pattern, "s"), f"a time like {pattern}")
    if pa.types.is_temporal(column.type):
        return numbers_of(column, Locale(zone))
    if is_text(column.type):
        column = _converted(
            words_of(text_of(column), lower=False), lambda some: _number_or_time(some, zone), _A_TIME
        )
        if column.type == pa.int64():
            return numbers_of(column)
    stamps = numbers_of(column)
    seconds = np.floor(stamps / 1000.0 ** ((stamps >= 1e11) * 1 + (stamps >= 1e14) + (stamps >= 1e17)))
    # Before 1973 or after 2200, a number is far likelier to be such as 20260131 or 20260131080000.
    require(~(seconds < 1e8) & ~(seconds > 7.3e9), stamps, _A_TIME)
    return np.asarray(seconds)


def lists_of(
    column: pa.Array, separator: str | None, convert: Callable[[pa.Array], Array]
) -> tuple[Array, Array]:
    """The items of all lists, converted, and where each list ends among them."""
    column = plain(column)
    if pa.types.is_null(column.type):
        column = column.cast(pa.list_(pa.string()))
    elif separator and not pa.types.is_nested(column.type):
        column = pc.split_pattern(text_of(column), separator)
    elif not is_list(column):
        raise TypeError(column.type)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if lengths.max() > MAX_LIST_LENGTH:
        row = int(lengths.argmax())
        raise BadValueError(row, f"has {lengths[row]:,} values, and a list may have {MAX_LIST_LENGTH:,}.")
    ends = np.cumsum(lengths, dtype=np.int64)
    try:
        items = column.flatten()
        return convert(items if len(items) else pa.array([], pa.int64())), ends
    except BadValueError as error:
        row = int(np.searchsorted(ends, error.row, "right"))
        raise BadValueError(row, str(error), whole_column=error.whole_column) from None


def vectors_of(column: pa.Array, size: int, locale: Locale) -> Array:
    """From lists, or text such as "[0.1, 0.2]" or "0.1 0.2". A missing vector or number is zeros."""
    column = plain(column)
    if is_text(column.type):
        inner = words_of(pc.utf8_trim(text_of(column), "[]() \t\r\n"), lower=False)
        column = pc.utf8_split_whitespace(
            pc.replace_substring_regex(inner, "[;|]" if locale.decimal == "," else "[,;|]", " ")
        )
    elif size == 1 and not pa.types.is_nested(column.type):
        column = pa.FixedSizeListArray.from_arrays(column, 1)
    numbers, ends = lists_of(column, None, partial(finite_numbers, locale=locale))
    lengths = np.diff(ends, prepend=0)
    if (wrong := (lengths != size) & (lengths != 0)).any():
        raise BadValueError(int(wrong.argmax()), f"has {lengths[wrong.argmax()]} values; its size is {size}.")
    vectors = np.zeros((len(column), size), np.float32)
    vectors[lengths > 0] = numbers.reshape(-1, size)
    return vectors


def finite_numbers(column: pa.Array, locale: Locale) -> Array:
    """In float32, with zeros for the missing."""
    numbers = numbers_of(column, locale)
    require(fits_float32(numbers) | np.isnan(numbers), numbers, "a finite number")
    return np.nan_to_num(numbers).astype(np.float32)


def fits_float32(values: Array) -> Array:
    return np.abs(values) <= float(np.finfo(np.float32).max)


def require(good: Array, values: Array, expected: str) -> None:
    if not good.all():
        row = int(good.argmin())
        found = "missing" if np.isnan(values[row]) else f"{values[row]:.15g}"
        raise BadValueError(row, f"is {found}; expected {expected}.")


def text_of(column: pa.Array) -> pa.Array:
    return _converted(column, lambda some: some.cast(pa.string()), "UTF-8 text")


def words_of(text: pa.Array, *, lower: bool) -> pa.Array:
    """Trimmed, and null for each way of writing that a value is missing."""
    trimmed = pc.utf8_trim_whitespace(text)
    lowered = pc.ascii_lower(trimmed)
    return pc.if_else(pc.is_in(lowered, _NO_NUMBER), None, lowered if lower else trimmed)


def _parse_numbers(text: pa.Array, locale: Locale, expected: str) -> pa.Array:
    if locale.decimal != ",":
        with suppress(pa.ArrowInvalid):
            filled = pc.cast(pc.binary_length(text), pa.bool_())
            return (pc.if_else(filled, text, None) if filled.false_count else text).cast(pa.float64())
    truth = pc.index_in(words_of(text, lower=True), _TRUTH)
    rest = _with_points(pc.if_else(truth.is_valid(), None, words_of(text, lower=False)), locale.decimal)
    numbers = _converted(rest, lambda some: _number_or_time(some, locale.zone), expected)
    return pc.coalesce(numbers.cast(pa.float64()), pc.divide(truth, 2).cast(pa.float64()))


def _with_points(words: pa.Array, decimal: str | None) -> pa.Array:
    """Numbers as a program writes them. "1,234" could be either, so it stays unless `decimal` says."""
    if decimal != "," and not pc.any(pc.match_substring(words, ",")).as_py():
        return words
    if_comma, if_point = (pc.match_substring_regex(words, _NUMBER[mark]).fill_null(False) for mark in ",.")
    if decimal:
        if_comma, if_point = (if_comma, False) if decimal == "," else (False, if_point)
    else:
        either = pc.and_(
            pc.and_(if_comma, if_point), pc.match_substring_regex(words, "[.,]").fill_null(False)
        )
        if_comma, if_point = pc.and_not(if_comma, if_point), pc.and_not(if_point, if_comma)
        if if_comma.true_count and either.true_count:
            row = pc.index(either, True).as_py()
            raise BadValueError(
                row, f'is "{words[row]}", among decimal commas.{_SET_DECIMAL}', whole_column=True
            )
    from_comma = pc.replace_substring(pc.replace_substring(words, ".", ""), ",", ".")
    return pc.if_else(if_comma, from_comma, pc.if_else(if_point, pc.replace_substring(words, ",", ""), words))


def _number_or_time(words: pa.Array, zone: str) -> pa.Array:
    """Numbers as floats, or ISO times as integer seconds."""
    with suppress(pa.ArrowInvalid):
        return words.cast(pa.float64())
    is_zoned = pc.match_substring_regex(words, _ZONED)
    zoned = pc.if_else(is_zoned, words, None).cast(pa.timestamp("ns", "UTC"))
    local = _placed(pc.if_else(is_zoned, None, words).cast(pa.timestamp("ns")), zone)
    return pc.coalesce(
        *(times.cast(pa.timestamp("s"), safe=False).cast(pa.int64()) for times in (zoned, local))
    )


def _placed(times: pa.Array, zone: str) -> pa.Array:
    if zone == "UTC" or getattr(times.type, "tz", None):
        return times
    return pc.assume_timezone(
        times.cast(pa.timestamp("s"), safe=False), zone, ambiguous="earliest", nonexistent="latest"
    )


def _converted(column: pa.Array, convert: Callable[[pa.Array], pa.Array], expected: str) -> pa.Array:
    """Arrow does not say which row it refused, so halve the rows until one is left."""
    with suppress(pa.ArrowInvalid):
        return convert(column)
    good, bad = 0, len(column)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            convert(column[:middle])
            good = middle
        except pa.ArrowInvalid:
            bad = middle
    value = str(column[good].as_py())[:80]
    hint = _SET_DECIMAL if re.search(r"\d,\d", value) else ""
    raise BadValueError(good, f'is "{value}"; expected {expected}.{hint}')
