"""What every format can do. A file is read in blocks: runs of rows that do not need each other."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO, ClassVar, NamedTuple

import pyarrow as pa

from starloom.errors import DataError
from starloom.spec.data import Format
from starloom.spec.snapshot import File
from starloom.storage.store import PinnedFile, Readable

BATCH_ROWS = 32_768


class Block(NamedTuple):
    rows: int
    #: The block's extent in the format's own unit, such as bytes or row groups.
    start: int
    stop: int
    #: How many lines or rows of the file come before it.
    preceding: int


class Malformed(NamedTuple):
    """Stands for one row that could not be parsed."""

    problem: str


@dataclass(frozen=True)
class Columns:
    """The columns to read, and what they are for. No use needs to be given."""

    names: Sequence[str]
    #: These may come dictionary-encoded.
    ids: frozenset[str] = frozenset()
    #: These may be parsed as floats, because nothing takes them for ids.
    numbers: frozenset[str] = frozenset()
    #: These stay lists, in a format that cannot tell one value from a list of one.
    lists: frozenset[str] = frozenset()

    def __or__(self, other: "Columns") -> "Columns":
        exact = {name for side in (self, other) for name in side.names if name not in side.numbers}
        return Columns(
            list(dict.fromkeys([*self.names, *other.names])),
            self.ids | other.ids,
            (self.numbers | other.numbers) - exact,
            self.lists | other.lists,
        )


@dataclass(frozen=True)
class Reading:
    """How one job reads its files."""

    options: Format
    #: Every column that it will ask for, by which a header is found. Empty for all that there are.
    names: Sequence[str] = ()
    #: Whether a CSV row of nothing but separators is a row, as it is when rows and scores must line up.
    keeps_empty_rows: bool = False


class FileFormat(ABC):
    """One file in one format."""

    title: ClassVar[str]
    #: Whether each row names its own columns, so that a file may lack some.
    is_sparse: ClassVar[bool] = False
    #: What to check if a column is not found.
    advice = ""

    def __init__(self, store: Readable, file: File, reading: Reading, codec: str | None) -> None:
        self.store, self.file, self.reading, self.codec = store, file, reading, codec

    @abstractmethod
    def scan(self) -> Iterator[Block]:
        """Cut the file into blocks that are not empty."""

    @abstractmethod
    def names(self) -> Iterator[list[str]]:
        """The columns. A sparse file gives those of one stretch of rows after another."""

    @abstractmethod
    def read(self, block: Block, columns: Columns) -> Iterator[pa.RecordBatch | Malformed]:
        """The block's rows in order, a bounded number at a time."""

    def locate(self, block: Block, row: int) -> str:
        """Where a row of the block is, as a user would look for it."""
        return f"row {block.preceding + row + 1}"

    @contextmanager
    def opened(self, block: Block | None = None) -> Iterator[BinaryIO]:
        source = PinnedFile(self.store, self.file)
        try:
            yield source  # type: ignore[misc]
        except (pa.ArrowException, OSError) as error:
            # Arrow may report the store's own error as if the file were at fault.
            where = f" from row {block.preceding + 1} on" if block else ""
            raise source.failure or DataError(
                f"{self.file.url} cannot be read as {self.title}{where}. Is it cut short? {error}"
            ) from None


def number_blocks(extents: Iterator[tuple[int, int, int]]) -> Iterator[Block]:
    """From the rows, start and stop of each."""
    preceding = 0
    for rows, start, stop in extents:
        if rows:
            yield Block(rows, start, stop, preceding)
        preceding += rows
