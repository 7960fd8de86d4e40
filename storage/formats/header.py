"""Finding a CSV file's delimiter and header, below whatever title it was given."""

import codecs
import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from starloom.errors import DataError
from starloom.spec.data import Format
from starloom.storage.formats.lines import NOT_UTF8
from starloom.storage.formats.names import Names

#: The header must end within this many bytes, and start within this many lines.
HEAD_BYTES = 2**20
_TITLE_LINES = 20
_ROWS_COMPARED = 5
_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?")


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    #: The bytes and lines that come before the first row.
    size: int
    lines: int
    #: Whether the file names its columns itself.
    is_written: bool = True


class _Candidate(NamedTuple):
    """One line, split one way."""

    header: Header
    as_row: Header
    #: How many of the wanted columns it names.
    found: int
    #: Whether the rows below it have as many fields.
    fits: bool
    following: list[list[str]]

    @property
    def rank(self) -> tuple[int, bool, bool, bool]:
        names = self.header.names
        # A spreadsheet pads its title with empty cells.
        return self.found, self.fits and len(names) > 1, 2 * sum(map(bool, names)) > len(names), self.fits

    @property
    def is_data(self) -> bool:
        """Whether it holds a number, as the column below does, other than as one of pandas' 0, 1, 2."""
        names = self.header.names
        if names == [str(i) for i in range(len(names))] and len(names) > 2:
            return False
        columns = zip(names, *self.following, strict=False)
        return any(
            _NUMBER.fullmatch(top) and all(not v or _NUMBER.fullmatch(v) for v in rest)
            for top, *rest in columns
        )


def find_header(head: bytes, url: str, options: Format, wanted: Sequence[str], usual: str) -> Header:
    """`wanted` tells the header from a title. `usual` is the delimiter that the file's name suggests."""
    if b"\0" in head[:2] or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise DataError(f"{url}, line 1: {NOT_UTF8}")
    candidates = []
    for candidate in _candidates(head, options, wanted, usual):
        if wanted and candidate.found == len(wanted) and candidate.fits:
            return candidate.header
        candidates.append(candidate)
    if not candidates:
        if head.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n,;"):
            raise DataError(f"{url} has no header that can be read in its first {HEAD_BYTES >> 20} MiB.")
        return Header([], usual, len(head), 0)
    first = [c for c in candidates if c.as_row.lines == candidates[0].as_row.lines]
    best = max(candidates, key=lambda candidate: candidate.rank)
    if options.columns and (not wanted or 2 * best.found <= len(wanted)):
        row = min(first, key=lambda c: abs(len(c.header.names) - len(options.columns)))
        return (row.header if row.header.names == options.columns else row.as_row)._replace(
            names=options.columns
        )
    rivals = {
        c.header.delimiter for c in candidates if (c.rank, c.as_row.lines) == (best.rank, best.as_row.lines)
    }
    if len(rivals) > 1 and best.rank[1] and not wanted:
        choices = " or ".join(map(repr, sorted(rivals)))
        raise DataError(f"{url} may be separated by {choices}. Say which in data.format.delimiter.")
    top = next((c for c in first if c.header.delimiter == best.header.delimiter), best)
    if not best.found and top.fits and top.is_data:
        return top.as_row._replace(names=[f"column_{i + 1}" for i in range(len(top.header.names))])
    return best.header


def _candidates(head: bytes, options: Format, wanted: Sequence[str], usual: str) -> Iterator[_Candidate]:
    start = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    for line in range(_TITLE_LINES):
        for delimiter in options.delimiter or dict.fromkeys(usual + ",;\t|\x01"):
            rows = _rows(head, start, delimiter, options.has_quotes)
            names, stop, lines = next(rows, ([], 0, 0))
            if not any(names := [name.strip() for name in names]):
                break
            following = list(islice((row for row, _, _ in rows if "".join(row).strip()), _ROWS_COMPARED))
            present = Names(names)
            yield _Candidate(
                Header(names, delimiter, stop, line + lines),
                Header(names, delimiter, start, line, is_written=False),
                found=sum(bool(present.matching(name)) for name in wanted),
                fits=2 * sum(len(row) == len(names) for row in following) >= len(following),
                following=following,
            )
        if (start := next(_lines(head, start), (b"", len(head)))[1]) == len(head):
            return


def _lines(head: bytes, start: int) -> Iterator[tuple[bytes, int]]:
    for line in re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+").finditer(head, start):
        if line.end() < HEAD_BYTES:
            yield line[0], line.end()


def _rows(head: bytes, start: int, delimiter: str, quoted: bool) -> Iterator[tuple[list[str], int, int]]:
    """Each row, with the byte at which it ends and the lines up to there."""
    stop = start

    def decoded() -> Iterator[str]:
        nonlocal stop
        for line, stop in _lines(head, start):  # noqa: B007
            yield line.decode(errors="replace")

    reader = csv.reader(
        decoded(), delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    )
    try:
        for row in reader:
            yield row, stop, reader.line_num
    except csv.Error:
        return
