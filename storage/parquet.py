"""Parquet. A block is a row group."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import pyarrow as pa
import pyarrow.parquet as pq

from starloom.errors import DataError
from starloom.spec.snapshot import File
from starloom.storage.blocks import Block, Columns
from starloom.storage.store import Store

_BATCH_ROWS = 32_768
#: A smaller row group is fetched whole, in few requests. A larger one is streamed.
_WHOLE_BYTES = 32 * 2**20


def scan(store: Store, file: File, columns: Columns) -> Iterator[Block]:
    footer = _footer(store, file)
    columns.check(footer.schema.to_arrow_schema().names, file)
    preceding = 0
    for group in range(footer.num_row_groups):
        if rows := footer.row_group(group).num_rows:
            yield Block(rows, group, group + 1, preceding)
        preceding += rows


def read(store: Store, file: File, block: Block, columns: Columns) -> Iterator[pa.RecordBatch]:
    footer = _footer(store, file)
    group = footer.row_group(block.start)
    chunks = [group.column(i) for i in range(group.num_columns)]
    whole = sum(chunk.total_compressed_size for chunk in chunks) <= _WHOLE_BYTES
    with _explained(file), store.open(file) as source:
        reader = pq.ParquetFile(
            source,
            metadata=footer,
            read_dictionary=[
                chunk.path_in_schema
                for chunk in chunks
                if chunk.path_in_schema in columns.ids and _has_few_values(chunk)
            ],
            pre_buffer=whole,
            buffer_size=0 if whole else 2**20,
            page_checksum_verification=True,
        )
        yield from reader.iter_batches(_BATCH_ROWS, [block.start], list(columns.names), use_threads=False)


def locate(_store: Store, _file: File, block: Block, row: int) -> str:
    return f"row {block.preceding + row + 1}"


def _has_few_values(chunk: pq.ColumnChunkMetaData) -> bool:
    """Arrow rebuilds the dictionary for each batch, which pays only while it is small."""
    if not chunk.has_dictionary_page:
        return False
    return bool(chunk.data_page_offset - chunk.dictionary_page_offset < 8 * _BATCH_ROWS)


@lru_cache(maxsize=16)
def _footer(store: Store, file: File) -> pq.FileMetaData:
    with _explained(file), store.open(file) as source:
        return pq.read_metadata(source)


@contextmanager
def _explained(file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{file.url} cannot be read as Parquet: {error}") from None
