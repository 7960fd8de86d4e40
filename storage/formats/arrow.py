"""Arrow's own file and stream formats. A block is a few record batches, or all of a stream."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, BinaryIO

import pyarrow as pa

from starloom.storage.formats.base import BATCH_ROWS, Block, Columns, FileFormat, number_blocks

MAGIC = b"ARROW1"


class Arrow(FileFormat):
    title = "Arrow"

    def scan(self) -> Iterator[Block]:
        return number_blocks(self._extents())

    def names(self) -> Iterator[list[str]]:
        yield self._names

    def read(self, block: Block, columns: Columns) -> Iterator[pa.RecordBatch]:
        with self.opened(block) as source:
            reader = self._reader(source, [self._names.index(name) for name in columns.names])
            for batch in map(reader.get_batch, range(block.start, block.stop)) if self._is_file else reader:
                batch.validate(full=True)  # nothing else checks that its offsets stay in its buffers
                yield from pa.table(batch).to_batches(BATCH_ROWS)

    def _extents(self) -> Iterator[tuple[int, int, int]]:
        with self.opened() as source:
            reader = self._reader(source, [0])
            if not self._is_file:
                yield sum(map(len, reader)), 0, 0
                return
            rows = start = 0
            for stop in range(1, reader.num_record_batches + 1):
                rows += len(reader.get_batch(stop - 1))
                if rows >= BATCH_ROWS or stop == reader.num_record_batches:
                    yield rows, start, stop
                    rows, start = 0, stop

    def _reader(self, source: BinaryIO, fields: Sequence[int] | None = None) -> Any:
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        return (pa.ipc.open_file if self._is_file else pa.ipc.open_stream)(source, options=options)

    @cached_property
    def _is_file(self) -> bool:
        return self.store.open(self.file).read(len(MAGIC)) == MAGIC

    @cached_property
    def _names(self) -> list[str]:
        with self.opened() as source:
            return list(self._reader(source).schema.names)
