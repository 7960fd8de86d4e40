"""Converting samples to Parquet that holds what a spec reads, and is known to decode."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import count, groupby

import pyarrow as pa
import pyarrow.parquet as pq

from starloom.feed import values
from starloom.feed.expressions import locale_of
from starloom.feed.keys import is_text
from starloom.feed.selection import Selection
from starloom.spec import locations
from starloom.spec.snapshot import File
from starloom.storage.store import Store
from starloom.training.communicator import Communicator
from starloom.training.reader import prefetched
from starloom.training.reporter import Reporter
from starloom.training.source import BadValueError, Source

#: Row groups are what is shuffled and shared out, so even a modest input should give several.
_ROW_GROUP_ROWS = 65_536
_FILE_ROW_GROUPS = 16


def write_staged(
    batches: Iterator[pa.RecordBatch], store: Store, folder: str, team: Communicator
) -> list[File]:
    """Each worker writes its own batches. Gives everyone's files, by rank."""
    tables = _row_groups(prefetched(batches, depth=2))
    files: list[dict[str, object]] = []
    numbers = count()
    for (schema, _), run in groupby(tables, lambda table: (table.schema, next(numbers) // _FILE_ROW_GROUPS)):
        url = locations.join(folder, f"part-{team.rank:04}-{len(files):05}.parquet")
        with tempfile.TemporaryFile() as file:
            with pq.ParquetWriter(pa.PythonFile(file, "w"), schema, write_page_checksum=True) as writer:
                for table in run:
                    writer.write_table(table)
            store.write(url, file)
        files.append(store.stat(url).model_dump())
    return [File(**file) for files in team.gather(files) for file in files]


def converted(
    source: Source, selection: Selection, team: Communicator, reporter: Reporter
) -> Iterator[pa.RecordBatch]:
    """This worker's run of the blocks, so that the files of all are in the input's order."""
    first, last = (len(source.sizes) * rank // team.size for rank in (team.rank, team.rank + 1))
    reporter.begin("staging", sum(source.sizes[first:last]))
    done = 0
    for block in range(first, last):
        for batch in source.apply(block, selection.all_columns, partial(convert, selection)):
            reporter.advance(done := done + len(batch))
            yield batch


def convert(selection: Selection, batch: pa.RecordBatch) -> pa.RecordBatch:
    """The columns stay as they are stored, so the same spec filters and derives from them in training."""
    selection.check(batch)
    columns, locale = selection.all_columns, locale_of(selection.spec.data)
    numbers = columns.numbers - {feature.source for feature in selection.spec.features.vector}
    return pa.record_batch(
        {
            name: _ready(batch[name], locale) if name in numbers else values.plain(batch[name])
            for name in columns.names
        }
    )


def _ready(column: pa.Array, locale: values.Locale) -> pa.Array:
    if is_text(column.type):
        # It stays text if it has words in rows that the filter leaves out.
        with suppress(BadValueError):
            return pa.array(values.numbers_of(column, locale), from_pandas=True)
    return values.plain(column)


def _row_groups(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Types may differ between the input's files, and such rows go into different files here too."""
    for _, alike in groupby(batches, lambda batch: batch.schema):
        held, rows = [], 0
        for batch in alike:
            held.append(batch)
            if (rows := rows + len(batch)) >= _ROW_GROUP_ROWS:
                yield pa.Table.from_batches(held)
                held, rows = [], 0
        if held:
            yield pa.Table.from_batches(held)
