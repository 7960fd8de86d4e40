"""What the formats that store one row after another share.

A block is a few megabytes of whole records. A file that is compressed, or not in UTF-8, cannot be
entered in the middle, and so is one block.
"""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from isal import igzip, isal_zlib

from starloom.errors import DataError
from starloom.jit import Array, kernel
from starloom.storage.formats.base import Block, Columns, FileFormat, Malformed

#: Also the longest that a record may be. A checkpoint's position depends on this number.
BLOCK_BYTES = 4 * 2**20

_STREAM_BUFFER_BYTES = 2**20


class BadRecordError(Exception):
    """Some record cannot be parsed. Halving finds which, so a parser need not know."""


class Cut(NamedTuple):
    """The whole records at the start of some bytes."""

    #: The bytes and lines that they take, with the blank ones among them.
    size: int
    lines: int
    #: For each record: its first byte, the byte after it, and the lines before it.
    places_R3: Array


class Records(NamedTuple):
    content: Array
    places_R3: Array

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.places_R3)

    def text(self) -> pa.Buffer:
        """Without the blank lines between them."""
        starts, stops = self.places_R3[:, 0], self.places_R3[:, 1]
        if (starts[1:] == stops[:-1]).all():
            return pa.py_buffer(self.content[starts[0] : stops[-1]])
        return pa.py_buffer(_join(self.content, self.places_R3))

    def record(self, number: int) -> bytes:
        start, stop, _ = self.places_R3[number]
        return self.content[start:stop].tobytes()


class RecordFormat(FileFormat):
    #: What its records are counted in.
    unit: ClassVar[str] = "line"

    @abstractmethod
    def cut(self, content: Array, at_end: bool) -> Cut: ...

    @abstractmethod
    def parse(self, records: Records, columns: Columns) -> pa.RecordBatch:
        """One row for each record, or `BadRecordError`."""

    @abstractmethod
    def why_no_record(self) -> str:
        """What it means that `cut` found none."""

    def body(self) -> tuple[int, int]:
        """The bytes and lines that come before the first record."""
        return 0, 0

    def scan(self) -> Iterator[Block]:
        start, line = self.body()
        blocks = (block for block, _ in self._walk(start, None, line) if block.rows)
        if self._is_seekable:
            yield from blocks
        elif rows := sum(block.rows for block in blocks):
            yield Block(rows, start, 0, line)

    def read(self, block: Block, columns: Columns) -> Iterator[pa.RecordBatch | Malformed]:
        for _, records in self._walk(block.start, block.stop or None, block.preceding):
            yield from self._parse_what_can_be(records, columns)

    def locate(self, block: Block, row: int) -> str:
        for piece, records in self._walk(block.start, block.stop or None, block.preceding):
            if row < piece.rows:
                return f"{self.unit} {piece.preceding + records.places_R3[row, 2] + 1}"
            row -= piece.rows
        raise IndexError(row)

    def stretches(self) -> Iterator[Records]:
        start, line = self.body()
        return (records for _, records in self._walk(start, None, line) if records.count)

    def head(self, size: int) -> bytes:
        with self._stream() as stream:
            return self._read(stream, size, 0)

    @property
    def encoding(self) -> str:
        return self.reading.options.encoding

    @property
    def _is_seekable(self) -> bool:
        return not self.codec and self.encoding in ("utf-8", "utf-8-sig")

    def _walk(self, start: int, stop: int | None, line: int) -> Iterator[tuple[Block, Records]]:
        with self._stream() as stream:
            if self._is_seekable:
                stream.seek(start)
                stop = stop or self.file.size
            else:
                self._read(stream, start, 0)
            rest, at_end = b"", False
            while rest or not at_end:
                wanted = min(BLOCK_BYTES, stop - start) if stop else BLOCK_BYTES
                content = rest + self._read(stream, wanted - len(rest), line)
                at_end = len(content) < wanted or start + wanted == stop
                if not content:
                    return
                bytes_ = np.frombuffer(content, np.uint8)
                size, lines, places = self.cut(bytes_, at_end)
                if not size:
                    raise DataError(f"{self.file.url}, {self.unit} {line + 1}: {self.why_no_record()}")
                yield Block(len(places), start, start + size, line), Records(bytes_, places)
                rest, start, line = content[size:], start + size, line + lines

    @contextmanager
    def _stream(self) -> Iterator[Any]:
        with self.opened() as source:
            if self._is_seekable:
                yield source
                return
            if self.codec == "gzip":  # which this library unpacks over twice as fast as Arrow
                stream = pa.PythonFile(igzip.IGzipFile(fileobj=source, mode="rb"), "r")
            else:
                stream = pa.input_stream(pa.PythonFile(source, "r"), self.codec, _STREAM_BUFFER_BYTES)
            yield pa.transcoding_input_stream(stream, self.encoding, "utf-8")

    def _read(self, stream: Any, size: int, line: int) -> bytes:
        try:
            return bytes(stream.read(size))
        except (OSError, EOFError, isal_zlib.error, pa.ArrowException, UnicodeError) as error:
            cause = (
                f"it is not {self.encoding}. Set data.format.encoding"
                if isinstance(error, UnicodeError)
                else f"its {self.codec} stream is cut short or damaged"
            )
            raise DataError(
                f"{self.file.url}, at or after {self.unit} {line + 1}: {cause} ({error})."
            ) from None

    def _parse_what_can_be(self, records: Records, columns: Columns) -> Iterator[pa.RecordBatch | Malformed]:
        if not records.count:
            return
        try:
            batch = self.parse(records, columns)
        except BadRecordError as error:
            batch = Malformed(str(error))
        if records.count == 1 or not isinstance(batch, Malformed):
            yield batch
            return
        for half in np.array_split(records.places_R3, 2):
            yield from self._parse_what_can_be(Records(records.content, half), columns)


@kernel
def _join(content: Array, places: Array) -> Array:
    joined, at = np.empty(len(content), np.uint8), 0
    for start, stop, _ in places:
        joined[at : at + stop - start] = content[start:stop]
        at += stop - start
    return joined[:at]
