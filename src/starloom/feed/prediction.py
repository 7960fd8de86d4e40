"""Writing scores to a Parquet file, in the order of the input."""

import tempfile
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from starloom.errors import DataError
from starloom.feed.decoding import Decoder
from starloom.feed.metrics import scores_of
from starloom.feed.scorer import Scorer
from starloom.jit import Array
from starloom.spec.work import score_columns
from starloom.storage.formats.base import Columns
from starloom.storage.store import Store
from starloom.training.source import Source

_ROW_GROUP_ROWS = 262_144


def predict(scorer: Scorer, source: Source, keep: Sequence[str], store: Store, output: str) -> None:
    """Call on every worker. Rank 0 writes the file, which appears whole or not at all."""
    batches = _gathered(scorer, source)
    if scorer.team.rank:
        for _ in batches:
            pass
        return
    kept = _KeptColumns(source, keep)
    names = score_columns(scorer.spec)
    schema = pa.schema([*kept.schema, *((name, pa.float32()) for name in names)])
    with tempfile.TemporaryFile() as file:
        with pq.ParquetWriter(pa.PythonFile(file, "w"), schema, use_dictionary=list(keep)) as writer:
            for logits in _in_row_groups(batches):
                scores = scores_of(scorer.spec, logits)
                writer.write_table(pa.table([*kept.take(len(logits)), *scores], schema=schema))
        file.seek(0)
        store.write(output, file)


def _gathered(scorer: Scorer, source: Source) -> Iterator[Array]:
    team = scorer.team
    for _, logits in scorer.logits(source, Decoder(scorer.spec, "predict"), "predicting", in_order=True):
        received, _ = team.exchange([[logits if rank == 0 else logits[:0]] for rank in range(team.size)])
        yield np.concatenate([parcel[0] for parcel in received])


def _in_row_groups(batches: Iterator[Array]) -> Iterator[Array]:
    held: list[Array] = []
    for logits in batches:
        held.append(logits)
        if sum(map(len, held)) >= _ROW_GROUP_ROWS:
            yield np.concatenate(held)
            held = []
    if held:
        yield np.concatenate(held)


class _KeptColumns:
    """Columns of the input that are copied to the output, with the types of the first file."""

    def __init__(self, source: Source, names: Sequence[str]) -> None:
        self._tables = self._read(source, names)
        self._held = next(self._tables) if names else pa.table({})
        self.schema = self._held.schema

    def take(self, rows: int) -> list[pa.ChunkedArray]:
        while self.schema and self._held.num_rows < rows:
            self._held = pa.concat_tables([self._held, next(self._tables)])
        taken, self._held = self._held.slice(0, rows), self._held.slice(rows)
        return list(taken.columns)

    @staticmethod
    def _read(source: Source, names: Sequence[str]) -> Iterator[pa.Table]:
        schema = None
        for block in range(len(source.sizes)):
            for batch in source.read(block, Columns(names)):
                table = pa.table(batch.select(names))
                schema = schema or pa.schema(
                    (field.name, pa.string() if pa.types.is_null(field.type) else field.type)
                    for field in table.schema
                )
                try:
                    yield table.cast(schema)
                except pa.ArrowException as error:
                    raise DataError(
                        f"{source.name_files([block])}: the kept columns do not fit "
                        f"the types that they have in the first file: {error}"
                    ) from None
