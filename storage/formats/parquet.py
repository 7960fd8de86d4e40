"""Parquet. A block is a row group."""

from collections.abc import Iterator
from functools import cached_property

import pyarrow as pa
import pyarrow.parquet as pq

from starloom.storage.formats.base import BATCH_ROWS, Block, Columns, FileFormat, number_blocks

#: A smaller row group is fetched whole, in few requests. A larger one is streamed.
_WHOLE_BYTES = 32 * 2**20


class Parquet(FileFormat):
    title = "Parquet"

    def scan(self) -> Iterator[Block]:
        groups = range(self._footer.num_row_groups)
        return number_blocks((self._footer.row_group(group).num_rows, group, group + 1) for group in groups)

    def names(self) -> Iterator[list[str]]:
        yield self._footer.schema.to_arrow_schema().names

    def read(self, block: Block, columns: Columns) -> Iterator[pa.RecordBatch]:
        group = self._footer.row_group(block.start)
        chunks = [group.column(i) for i in range(group.num_columns)]
        whole = sum(chunk.total_compressed_size for chunk in chunks) <= _WHOLE_BYTES
        # Spark's default timestamps are instants, though the file names no zone.
        instants = {chunk.path_in_schema for chunk in chunks if chunk.physical_type == "INT96"}
        with self.opened(block) as source:
            reader = pq.ParquetFile(
                source,
                metadata=self._footer,
                read_dictionary=[
                    chunk.path_in_schema
                    for chunk in chunks
                    if chunk.path_in_schema in columns.ids and _has_few_values(chunk)
                ],
                pre_buffer=whole,
                buffer_size=0 if whole else 2**20,
                page_checksum_verification=True,
            )
            for batch in reader.iter_batches(
                BATCH_ROWS, [block.start], list(columns.names), use_threads=False
            ):
                yield _in_utc(batch, instants) if instants else batch

    @cached_property
    def _footer(self) -> pq.FileMetaData:
        with self.opened() as source:
            return pq.read_metadata(source)


def _has_few_values(chunk: pq.ColumnChunkMetaData) -> bool:
    """Arrow rebuilds the dictionary for each batch, which pays only while it is small."""
    if not chunk.has_dictionary_page:
        return False
    return bool(chunk.data_page_offset - chunk.dictionary_page_offset < 8 * BATCH_ROWS)


def _in_utc(batch: pa.RecordBatch, names: set[str]) -> pa.RecordBatch:
    return batch.cast(
        pa.schema(f.with_type(pa.timestamp("ns", "UTC")) if f.name in names else f for f in batch.schema)
    )
