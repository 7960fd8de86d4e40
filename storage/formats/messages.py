"""The values of Kafka messages as rows. JSON and tf.Example hold one row each, and Arrow any number."""

from collections.abc import Sequence
from typing import Literal, cast

import numpy as np
import pyarrow as pa

from starloom.jit import Array
from starloom.storage.formats import json_lines
from starloom.storage.formats.base import Columns
from starloom.storage.formats.records import BadRecordError, Records
from starloom.storage.formats.tf_example import Examples


def parse(
    kind: Literal["json", "tf_example", "arrow"], values: Sequence[bytes | None], columns: Columns
) -> tuple[pa.RecordBatch, Array]:
    """The rows, and how many each message holds. Raises `BadRecordError` if any is malformed."""
    if not all(values):
        raise BadRecordError("this message is empty.")
    contents = cast(Sequence[bytes], values)
    if kind == "arrow":
        return _parse_arrow(contents, columns)
    counts = np.ones(len(values), np.int64)
    if kind == "json":
        return json_lines.parse(_records(contents, b"\n"), columns), counts
    examples = Examples(_records(contents, b""))
    return pa.record_batch(
        {n: examples.column(n, as_lists=n in columns.lists) for n in columns.names}
    ), counts


def _records(values: Sequence[bytes], ending: bytes) -> Records:
    sizes = np.fromiter(map(len, values), np.int64, len(values)) + len(ending)
    stops = np.cumsum(sizes)
    places = np.stack([stops - sizes, stops, np.arange(len(values))], axis=1)
    return Records(np.frombuffer(ending.join([*values, b""]), np.uint8), places)


def _parse_arrow(values: Sequence[bytes], columns: Columns) -> tuple[pa.RecordBatch, Array]:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    try:
        tables = [pa.ipc.open_stream(value, options=options).read_all() for value in values]
        for table in tables:
            table.validate(full=True)  # nothing else checks that its offsets stay in its buffers
            if lacking := set(columns.names).difference(table.schema.names):
                raise BadRecordError(f'this message has no column "{min(lacking)}".')
        # Messages whose types differ fail here, and halving then parses them apart.
        joined = pa.concat_tables(table.select(columns.names) for table in tables)
        batch = pa.record_batch({name: joined[name].combine_chunks() for name in columns.names})
    except (pa.ArrowException, OSError, KeyError, UnicodeError) as error:
        raise BadRecordError(f"this is not an Arrow IPC stream ({error}).") from None
    return batch, np.array([len(table) for table in tables])
