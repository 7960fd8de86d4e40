"""TFRecord files of tf.Example, read without TensorFlow.

A record is its length, that length's checksum, the content and the content's checksum.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa

from starloom.jit import Array, inline, kernel, load_word
from starloom.storage.formats import tf_example
from starloom.storage.formats.base import Columns
from starloom.storage.formats.records import BLOCK_BYTES, BadRecordError, Cut, RecordFormat, Records

_U = np.uint64
_HEADER_BYTES, _CHECKSUM_BYTES = 12, 4


class TfRecord(RecordFormat):
    title = "TFRecord"
    unit = "record"
    is_sparse = True

    @property
    def encoding(self) -> str:
        return "utf-8"  # which leaves the bytes as they are

    def names(self) -> Iterator[list[str]]:
        for records in self.stretches():
            found = []
            with suppress(BadRecordError):
                found = sorted(tf_example.Examples(records).names)
            yield found

    def cut(self, content: Array, at_end: bool) -> Cut:
        size, places = _cut(content, _CRC_TABLES)
        return Cut(size, len(places), places)

    def why_no_record(self) -> str:
        return (
            f"the file is cut short or damaged here, or the record is longer than {BLOCK_BYTES >> 20} MiB. "
            "Starloom reads TFRecord that is plain, or compressed with gzip or zstd."
        )

    def parse(self, records: Records, columns: Columns) -> pa.RecordBatch:
        if not _are_intact(records.content, records.places_R3, _CRC_TABLES):
            raise BadRecordError("its checksum is wrong.")
        examples = tf_example.Examples(records)
        return pa.record_batch({n: examples.column(n, as_lists=n in columns.lists) for n in columns.names})


def is_tfrecord(head: bytes) -> bool:
    content = np.frombuffer(head, np.uint8)
    return len(head) >= _HEADER_BYTES and _are_intact(content, np.array([[0, 8, 0]], np.int32), _CRC_TABLES)


def _crc_tables() -> Array:
    """For CRC-32C, eight bytes at a time: table k is that of a byte followed by k zeros."""
    tables, remainders = [], np.arange(256, dtype=_U)
    for _ in range(8):
        for _ in range(8):
            remainders = (remainders >> _U(1)) ^ (remainders & _U(1)) * _U(0x82F63B78)
        tables.append(remainders)
    return np.stack(tables).astype(np.uint32)


_CRC_TABLES = _crc_tables()


@inline
def _is_intact(content: Array, start: int, stop: int, tables: Array) -> bool:
    """Whether the four bytes after a run are its masked checksum."""
    crc, whole = _U(0xFFFFFFFF), stop - (stop - start) % 8
    for at in range(start, whole, 8):
        word, crc = load_word(content, at) ^ crc, _U(0)
        for k in range(8):
            crc ^= tables[7 - k, (word >> _U(8 * k)) & _U(0xFF)]
    for at in range(whole, stop):
        crc = (crc >> _U(8)) ^ tables[0, (crc ^ content[at]) & _U(0xFF)]
    crc ^= _U(0xFFFFFFFF)
    masked = (((crc >> _U(15)) | (crc << _U(17))) + _U(0xA282EAD8)) & _U(0xFFFFFFFF)
    return bool(masked == load_word(content, stop - 4) >> _U(32))


@kernel
def _are_intact(content: Array, places: Array, tables: Array) -> bool:
    intact = True
    for start, stop, _ in places:
        intact &= _is_intact(content, start + 0, stop + 0, tables)
    return intact


@kernel
def _cut(content: Array, tables: Array) -> tuple[int, Array]:
    places = np.empty((len(content) // (_HEADER_BYTES + _CHECKSUM_BYTES) + 1, 3), np.int32)
    at = count = 0
    last = len(content) - _HEADER_BYTES - _CHECKSUM_BYTES
    while at <= last:
        length = load_word(content, at)
        if length > _U(last - at) or not _is_intact(content, at, at + 8, tables):
            break
        stop = at + _HEADER_BYTES + np.int64(length)
        places[count] = at + _HEADER_BYTES, stop, count
        at, count = int(stop) + _CHECKSUM_BYTES, count + 1
    return at, places[:count].copy()
