"""CSV with a header line. A block is a few megabytes of whole records.

Every column is read as text, so an id keeps its leading zeros and never passes through a float.
"""

import csv
import io
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.csv

from starloom.errors import DataError
from starloom.jit import Array, kernel
from starloom.spec.snapshot import File
from starloom.storage.blocks import Block, Columns
from starloom.storage.store import Store

#: Also the longest that a record may be. A checkpoint's position depends on this number.
BLOCK_BYTES = 4 * 2**20

_QUOTE, _COMMA, _CR, _LF = b'",\r\n'


def scan(store: Store, file: File, columns: Columns) -> Iterator[Block]:
    if not file.size:
        return
    names, start, lines = _header(store, file)
    if len(names) == 1 and any(mark in names[0] for mark in ";\t|"):
        raise DataError(f'{file.url} is not separated by commas: its header is "{names[0][:80]}".')
    columns.check(names, file)
    while start < file.size:
        _, size, rows, more_lines = _take_records(store, file, start, lines, BLOCK_BYTES)
        if rows:
            yield Block(rows, start, start + size, lines)
        start, lines = start + size, lines + more_lines


def read(store: Store, file: File, block: Block, columns: Columns) -> Iterator[pa.RecordBatch]:
    names = _header(store, file)[0]
    content = _read(store, file, block.start, block.stop - block.start)
    ragged: list[pyarrow.csv.InvalidRow] = []

    def refuse(row: pyarrow.csv.InvalidRow) -> str:
        ragged.append(row)
        return "error"

    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(content),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=BLOCK_BYTES + 1),
            pyarrow.csv.ParseOptions(newlines_in_values=True, invalid_row_handler=refuse),
            pyarrow.csv.ConvertOptions(
                include_columns=list(columns.names),
                column_types=dict.fromkeys(columns.names, pa.string()),
            ),
        )
    except pa.ArrowInvalid as error:
        if not ragged:
            line = block.preceding + 1
            raise DataError(f"{file.url} cannot be read as UTF-8 CSV from line {line} on: {error}") from None
        raise DataError(
            f"{file.url}, {locate(store, file, block, ragged[0].number - 1)}: there are "
            f"{ragged[0].actual_columns} fields, and the header has {len(names)}."
        ) from None
    yield from table.to_batches()


def locate(store: Store, file: File, block: Block, row: int) -> str:
    lines = _take_records(store, file, block.start, block.preceding, row + 1)[3]
    return f"line {block.preceding + lines}"


@lru_cache(maxsize=16)
def _header(store: Store, file: File) -> tuple[list[str], int, int]:
    """The column names, and the bytes and lines that they take."""
    content, size, _, lines = _take_records(store, file, 0, 0, 1)
    try:
        records = csv.reader(io.StringIO(content[:size].decode("utf-8-sig"), newline=""))
        names: list[str] = next(filter(None, records), [])
    except (UnicodeDecodeError, csv.Error) as error:
        raise DataError(f"{file.url} cannot be read as UTF-8 CSV: {error}.") from None
    return [name.strip() for name in names], size, lines


def _read(store: Store, file: File, start: int, size: int) -> bytes:
    with store.open(file) as source:
        source.seek(start)
        return source.read(size)


def _take_records(store: Store, file: File, start: int, line: int, most: int) -> tuple[bytes, int, int, int]:
    """Read on from `start`. Gives what was read, and the bytes, rows and lines of whole records."""
    content = _read(store, file, start, BLOCK_BYTES)
    at_end = start + len(content) == file.size
    size, rows, lines = _measure(np.frombuffer(content, np.uint8), at_end, most)
    if not size:
        raise DataError(
            f"{file.url}, line {line + 1}: a quote is never closed, "
            f"or the record is longer than {BLOCK_BYTES >> 20} MiB."
        )
    return content, size, rows, lines


@kernel
def _measure(text: Array, at_end: bool, most: int) -> tuple[int, int, int]:
    """The bytes, rows and lines of up to `most` whole records, by the rules of Arrow's parser.

    A quote opens only at the start of a field, and an empty line is no row.
    """
    size = rows = lines = whole_lines = 0
    quoted = False
    closed_at = -2
    for i in range(len(text)):
        byte = text[i]
        if byte > _QUOTE:
            continue
        if byte == _QUOTE:
            if quoted:
                quoted, closed_at = False, i
            else:
                quoted = i in (size, closed_at + 1) or text[i - 1] == _COMMA
        elif byte in (_LF, _CR):
            if byte == _CR and (text[i + 1] == _LF if i + 1 < len(text) else not at_end):
                continue
            lines += 1
            if not quoted:
                rows += text[size] not in (_LF, _CR)
                size, whole_lines = i + 1, lines
                if rows == most:
                    return size, rows, whole_lines
    if at_end and not quoted and size < len(text):
        return len(text), rows + 1, lines + 1
    return size, rows, whole_lines
