"""A file of samples in any format, whose columns go by the names that a spec gives them."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from starloom.errors import DataError
from starloom.spec.data import MAX_COLUMNS
from starloom.spec.schema import suggest
from starloom.spec.snapshot import File
from starloom.storage.formats.base import Block, Columns, Malformed, Reading
from starloom.storage.formats.detection import detect
from starloom.storage.formats.names import Names, partition_keys
from starloom.storage.store import Readable


class SampleFile:
    def __init__(self, store: Readable, file: File, reading: Reading) -> None:
        self.url, self.format = file.url, detect(store, file, reading)
        self._wanted = reading.names
        self.partition = partition_keys(file.url)
        self._folders = Names(list(self.partition))

    def scan(self) -> Iterator[Block]:
        """An empty part need not have the columns."""
        for number, block in enumerate(self.format.scan()):
            for name in () if number else self._wanted:
                self._place_of(name)
            yield block

    def read(self, block: Block, columns: Columns) -> Iterator[pa.RecordBatch | Malformed]:
        places = {name: self._place_of(name) for name in columns.names}
        whole = {name: place[0] for name, place in places.items() if len(place) == 1}
        uses = (
            frozenset(whole[n] for n in use if n in whole)
            for use in (columns.ids, columns.numbers, columns.lists)
        )
        # With only a partition's keys to give, some column is still read to count the rows.
        tops = (
            list(dict.fromkeys(place[0] for place in places.values() if place))
            or self._stored.present[:1]
            or ["_"]
        )
        for batch in self.format.read(block, Columns(tops, *uses)):
            if isinstance(batch, Malformed):
                yield batch
            else:
                yield pa.record_batch(
                    {name: self._column(batch, name, place) for name, place in places.items()}
                )

    def lacking(self, names: Sequence[str]) -> list[str]:
        """Those that neither its first rows nor its folders give."""
        return [name for name in names if not (self._stored.matching(name) or self._folders.matching(name))]

    @cached_property
    def _stored(self) -> Names:
        """Of a sparse file, those of its first rows."""
        present = next(self.format.names(), [])
        check_width(len(present), self.url)
        return Names(present)

    def _place_of(self, name: str) -> list[str]:
        """The stored column and the fields within it, or nothing for a partition's key."""
        outer, *inner = name.split(".")
        found = self._stored.matching(name)
        if not found and self._folders.matching(name):
            return []
        if self.format.is_sparse:
            return found[:1] or [name]
        found, inner = (found, []) if found else (self._stored.matching(outer), inner)
        if not found:
            hint = suggest(name, [*self._stored.present, *self.partition])
            raise DataError(f'{self.url} has no column "{name}". {hint}{self.format.advice}')
        if len(found) > 1:
            raise DataError(f'{self.url} has two columns named "{name}". Rename one.')
        return [*found, *inner]

    def _column(self, batch: pa.RecordBatch, name: str, place: list[str]) -> pa.Array:
        if not place:
            return pa.repeat(
                pa.scalar(self.partition[self._folders.matching(name)[-1]], pa.string()), len(batch)
            )
        column = batch.column(place[0])
        for field in place[1:]:
            fields = [each.name for each in column.type] if pa.types.is_struct(column.type) else []
            if len(found := Names(fields).matching(field)) != 1:
                raise DataError(f'{self.url} has no column "{name}": "{field}" is not in {column.type}.')
            column = pc.struct_field(column, found)
        return column


def check_width(columns: int, url: str) -> None:
    if columns > MAX_COLUMNS:
        raise DataError(f"{url} has more than {MAX_COLUMNS:,} columns.")
