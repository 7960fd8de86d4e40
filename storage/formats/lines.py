"""Cutting text into records at its line ends, whichever kind they are."""

import codecs

import numpy as np

from starloom.jit import Array, inline, kernel, load_word
from starloom.storage.formats import records
from starloom.storage.formats.records import Cut, RecordFormat

_U = np.uint64
_QUOTE, _CR, _LF = b'"\r\n'
_ONES, _HIGH_BITS = _U(0x0101010101010101), _U(0x8080808080808080)

NOT_UTF8 = "this is not UTF-8. Save it as UTF-8, or set data.format.encoding, such as gbk, cp1252 or utf-16."


class LineFormat(RecordFormat):
    def body(self) -> tuple[int, int]:
        return len(codecs.BOM_UTF8) * (self.head(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8), 0

    def why_no_record(self) -> str:
        return f"the line is longer than {records.BLOCK_BYTES >> 20} MiB."


def cut_lines(
    content: Array, at_end: bool, *, blank: str = " \t", delimiter: str = "", comment: str = ""
) -> Cut:
    """A line of nothing but `blank` characters is no record. With a `delimiter`, fields may be quoted."""
    is_blank = np.zeros(256, bool)
    is_blank[list(f"{blank}\r\n".encode())] = True
    return Cut(
        *_cut(content, at_end, is_blank, ord(delimiter) if delimiter else -1, ord(comment) if comment else -1)
    )


@inline
def _holds(word: np.uint64, byte: int) -> np.uint64:
    differs = word ^ (_ONES * _U(byte))
    return (differs - _ONES) & ~differs & _HIGH_BITS


@inline
def _is_record(text: Array, start: int, stop: int, is_blank: Array, comment: int) -> bool:
    while start < stop and is_blank[text[start]]:
        start += 1
    return bool(start < stop and text[start] != comment)


@kernel
def _cut(text: Array, at_end: bool, is_blank: Array, delimiter: int, comment: int) -> tuple[int, int, Array]:
    """By the rules of Arrow's CSV parser, in which a quote opens only at the start of a field."""
    places = np.empty((len(text) // 2 + 1, 3), np.int32)
    quote = _QUOTE if delimiter >= 0 else _LF
    size = rows = lines = whole_lines = 0
    quoted, opened_on, closed_at = False, 0, -2
    for first in range(0, len(text), 8):
        if first + 8 <= len(text):
            word = load_word(text, first)
            if not _holds(word, _LF) | _holds(word, _CR) | _holds(word, quote):
                continue
        for i in range(first, min(first + 8, len(text))):
            byte = text[_U(i)]
            if byte in (_LF, _CR):
                if byte == _CR and (text[i + 1] == _LF if i + 1 < len(text) else not at_end):
                    continue
                lines += 1
                if not quoted:
                    places[rows] = size, i + 1, whole_lines
                    rows += _is_record(text, size, i, is_blank, comment)
                    size, whole_lines = i + 1, lines
            elif byte == quote and quoted:
                follows = text[i + 1] + 0 if i + 1 < len(text) else _LF
                if lines > opened_on and follows not in (_QUOTE, _LF, _CR, delimiter):
                    # Two stray quotes have swallowed the rows between them.
                    return size, whole_lines, places[:rows].copy()
                quoted, closed_at = False, i
            elif byte == quote and (i in (size, closed_at + 1) or text[i - 1] == delimiter):
                quoted, opened_on = True, opened_on if i == closed_at + 1 else lines
    if at_end and not quoted and size < len(text):
        places[rows] = size, len(text), whole_lines
        rows += _is_record(text, size, len(text), is_blank, comment)
        size, whole_lines = len(text), lines + 1
    return size, whole_lines, places[:rows].copy()
