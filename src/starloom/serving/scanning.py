"""Finding where each wanted value lies in a request, without making an object of any.

This knows only a request's outline. What the values mean, and what is wrong with a request that does not
fit the outline, is left to a real JSON parser.
"""

import numpy as np

from starloom.jit import Array, inline, kernel

_U = np.uint64
_QUOTE, _ESCAPE, _COLON, _COMMA, _OPEN, _CLOSE, _OPEN_LIST, _CLOSE_LIST, _SPACE = b'"\\:,{}[] '
_MINUS, _ZERO, _NINE = b"-09"
_CONTEXT, _CANDIDATES, _NULL = (
    np.frombuffer(word, np.uint8) for word in (b'"context"', b'"candidates"', b"null")
)
_NAN = np.frombuffer(b"nan", np.uint8)
#: A place past the end of any request, which is what a broken one leads to.
_BROKEN = 2**30


@inline
def _byte(text: Array, at: int) -> int:
    return text[_U(at)] + 0 if at < len(text) else 0


@inline
def _past_spaces(text: Array, at: int) -> int:
    while 0 < _byte(text, at) <= _SPACE:
        at += 1
    return at


@inline
def _past(text: Array, at: int, mark: int) -> int:
    """After a mark that must be here, and the spaces around it."""
    at = _past_spaces(text, at)
    return _past_spaces(text, at + 1) if _byte(text, at) == mark else _BROKEN


@inline
def _past_string(text: Array, at: int) -> int:
    at += 1
    while at < len(text):
        if text[_U(at)] == _QUOTE:
            return at + 1
        at += 2 if text[_U(at)] == _ESCAPE else 1
    return _BROKEN


@inline
def _past_value(text: Array, at: int) -> int:
    start, depth = at, 0
    while at < len(text):
        byte = text[_U(at)]
        is_closing = (byte == _CLOSE) | (byte == _CLOSE_LIST)
        if depth == 0 and (is_closing or byte == _COMMA or byte <= _SPACE):
            return at if at > start else _BROKEN
        depth += int((byte == _OPEN) | (byte == _OPEN_LIST)) - int(is_closing)
        at = _past_string(text, at) if byte == _QUOTE else at + 1
        if depth == 0 and (is_closing or byte == _QUOTE):
            return at
    return _BROKEN


@inline
def _is_at(text: Array, at: int, words: Array, start: int, stop: int) -> bool:
    if at + stop - start > len(text):
        return False
    same = 0
    while start + same < stop and text[_U(at + same)] == words[_U(start + same)]:
        same += 1
    return start + same == stop


@inline
def _has_escape(text: Array, start: int, stop: int) -> bool:
    found = False
    for at in range(start, min(stop, len(text))):
        found |= text[_U(at)] == _ESCAPE
    return found


@inline
def _past_object(
    text: Array, at: int, keys: Array, bounds: Array, follows: Array, is_plain: bool, spans: Array, row: int
) -> int:
    """`follows` remembers which key came after which, since candidates nearly always keep one order."""
    at, last = _past(text, at, _OPEN), len(follows) - 1
    if _byte(text, at) == _CLOSE:
        return at + 1
    while _byte(text, at) == _QUOTE:
        key = follows[last] + 0
        if not _is_at(text, at, keys, bounds[key], bounds[key + 1]):
            key = len(bounds) - 2
            while key >= 0 and not _is_at(text, at, keys, bounds[key], bounds[key + 1]):
                key -= 1
        stop = at + bounds[key + 1] - bounds[key] if key >= 0 else _past_string(text, at)
        if key < 0 and not is_plain and _has_escape(text, at, stop):
            return _BROKEN
        start = _past(text, stop, _COLON)
        at = _past_value(text, start)
        if key >= 0:
            spans[row, key, 0], spans[row, key, 1], follows[last], last = start, at, key, key
        if _byte(text, _past_spaces(text, at)) == _CLOSE:
            return _past_spaces(text, at) + 1
        at = _past(text, at, _COMMA)
    return _BROKEN


@kernel
def scan(text: Array, keys: Array, bounds: Array, is_plain: bool, most: int) -> tuple[bool, Array]:
    """Whether a request fits the outline, and the start and stop of each [candidate, key], or zeros.

    `keys` are quoted. Unless `is_plain`, which says that the text escapes no more than it must, a key with
    an escape does not fit, since it may be another spelling of one of them.
    """
    room = 0
    for at in range(len(text)):
        room += text[at] == _OPEN
    spans = np.zeros((min(room, most) + 1, len(bounds) - 1, 2), np.int32)
    follows, rows, has_context = np.zeros(len(bounds), np.int32), -1, False
    at, mark = 0, _OPEN
    while mark == _OPEN or _byte(text, _past_spaces(text, at)) == _COMMA:
        at, mark = _past(text, at, mark), _COMMA
        if not has_context and _is_at(text, at, _CONTEXT, 0, len(_CONTEXT)):
            at, has_context = _past(text, at + len(_CONTEXT), _COLON), True
            at = _past_object(text, at, keys, bounds, follows, is_plain, spans, 0)
        elif rows < 0 and _is_at(text, at, _CANDIDATES, 0, len(_CANDIDATES)):
            at, rows = _past(text, _past(text, at + len(_CANDIDATES), _COLON), _OPEN_LIST), 0
            while rows + 1 < len(spans) and _byte(text, at) != _CLOSE_LIST and at < len(text):
                at, rows = _past(text, at, _COMMA) if rows else at, rows + 1
                at = _past_spaces(text, _past_object(text, at, keys, bounds, follows, is_plain, spans, rows))
            at = _past(text, at, _CLOSE_LIST)
        else:
            at = _BROKEN
    for row in range(1, rows + 1):
        for key in range(spans.shape[1]):
            if spans[row, key, 1] == 0:
                spans[row, key, 0], spans[row, key, 1] = spans[0, key, 0], spans[0, key, 1]
    return rows >= 0 and _past(text, at, _CLOSE) == len(text), spans[1 : max(rows, 0) + 1]


@inline
def _is_integer(text: Array, start: int, stop: int) -> bool:
    found = True
    for at in range(start + int(text[_U(start)] == _MINUS and stop > start + 1), stop):
        found &= _ZERO <= text[_U(at)] <= _NINE
    return found


@kernel
def lay_out(text: Array, spans: Array, keys: Array, are_ids: bool) -> tuple[Array, Array, Array]:
    """Some columns as one array of text: its offsets, its bytes, and which columns are so simple.

    Simple ids are strings without escapes and integers, and simple numbers are not quoted. None is long.
    """
    longest = 64
    offsets, used = np.zeros(len(keys) * len(spans) + 1, np.int32), 0
    out, is_simple = np.empty(longest * len(offsets), np.uint8), np.ones(len(keys), np.bool_)
    for column, key in enumerate(keys):
        for row in range(len(spans)):
            start, stop = spans[row, key, 0] + 0, spans[row, key, 1] + 0
            first = _byte(text, start)
            if stop == 0 or (stop - start == len(_NULL) and _is_at(text, start, _NULL, 0, len(_NULL))):
                start = stop
            elif (
                are_ids and first == _QUOTE and stop - start <= longest and not _has_escape(text, start, stop)
            ):
                start, stop = start + 1, stop - 1
            elif stop - start > longest or not (
                _is_integer(text, start, stop) if are_ids else first == _MINUS or _ZERO <= first <= _NINE
            ):
                start, is_simple[column] = stop, False
            for at in range(start, stop):
                out[_U(used + at - start)] = text[_U(at)]
            used += stop - start
            if start == stop and not are_ids:
                out[used : used + len(_NAN)] = _NAN
                used += len(_NAN)
            offsets[column * len(spans) + row + 1] = used
    return offsets, out[:used], is_simple
