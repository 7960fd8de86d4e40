"""ORC. A block is a stripe."""

from collections.abc import Iterator

import pyarrow as pa
from pyarrow.orc import ORCFile

from starloom.storage.formats.base import BATCH_ROWS, Block, Columns, FileFormat, number_blocks


class Orc(FileFormat):
    title = "ORC"

    def scan(self) -> Iterator[Block]:
        with self.opened() as source:
            reader = ORCFile(source)
            # Arrow does not tell a stripe's rows, so one column is read.
            yield from number_blocks(
                (len(reader.read_stripe(i, [0])), i, i + 1) for i in range(reader.nstripes)
            )

    def names(self) -> Iterator[list[str]]:
        with self.opened() as source:
            yield ORCFile(source).schema.names

    def read(self, block: Block, columns: Columns) -> Iterator[pa.RecordBatch]:
        with self.opened(block) as source:
            stripe = ORCFile(source).read_stripe(block.start, list(columns.names))
        yield from pa.table(stripe).to_batches(BATCH_ROWS)
