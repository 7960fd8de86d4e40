"""Blocks: the runs of rows that a file can be read in, each without the others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import pyarrow as pa

from starloom.errors import DataError
from starloom.spec.schema import suggest
from starloom.spec.snapshot import File
from starloom.storage.store import Store


class Block(NamedTuple):
    rows: int
    #: The block's extent in the format's own unit: bytes or row groups.
    start: int
    stop: int
    #: How many lines or rows of the file come before it.
    preceding: int


@dataclass(frozen=True)
class Columns:
    names: Sequence[str]
    #: Those that may come dictionary-encoded.
    ids: frozenset[str] = frozenset()

    def check(self, present: Sequence[str], file: File) -> None:
        for name in self.names:
            if name not in present:
                raise DataError(f'{file.url} has no column "{name}". {suggest(name, present)}')
            if present.count(name) > 1:
                raise DataError(f'{file.url} has two columns named "{name}". Rename one.')


class Format(Protocol):
    """A module that reads one file format."""

    def scan(self, store: Store, file: File, columns: Columns) -> Iterator[Block]:
        """Cut a file into blocks that are not empty, checking that it has the columns."""

    def read(self, store: Store, file: File, block: Block, columns: Columns) -> Iterator[pa.RecordBatch]:
        """The block's rows in order, a bounded number at a time."""

    def locate(self, store: Store, file: File, block: Block, row: int) -> str:
        """Where a row of the block is, as a user would look for it."""
