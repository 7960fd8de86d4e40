"""A snapshot's files as numbered blocks of rows, and choices among those rows."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa

from starloom.errors import DataError
from starloom.jit import Array
from starloom.spec.schema import suggest
from starloom.spec.snapshot import Snapshot
from starloom.storage.formats.base import Block, Columns, Malformed, Reading
from starloom.storage.formats.files import SampleFile
from starloom.storage.store import Readable
from starloom.training.communicator import Communicator
from starloom.training.reporter import Reporter

_THREADS = 8
#: Where each row names its own columns, one that this many stretches lack is taken for a mistake.
_SEARCHED_STRETCHES = 500


class BadValueError(Exception):
    """Raised by what looks at a batch. The source adds the file and the line."""

    def __init__(self, row: int, problem: str, *, whole_column: bool = False) -> None:
        """With `whole_column`, leaving the row out would mend nothing."""
        super().__init__(problem)
        self.row, self.whole_column = row, whole_column


class Classifier(Protocol):
    @property
    def columns(self) -> Columns: ...

    def __call__(self, batch: pa.RecordBatch, file: int, rows: Array) -> Array:
        """A small number for each row, given its file's place in the snapshot and its own in the file."""


class _Part(NamedTuple):
    file: int
    block: Block
    first_row: int
    #: The block's rows that are left out as bad.
    bad: Sequence[int] = ()


class Source:
    """Every worker must make the same calls, apart from `read` and those that name a place."""

    def __init__(
        self, snapshot: Snapshot, store: Readable, reading: Reading, team: Communicator, reporter: Reporter
    ) -> None:
        self._files, self._team, self._reporter = snapshot.files, team, reporter
        self._open = lru_cache(64)(lambda number: SampleFile(store, snapshot.files[number], reading))
        self._choice: tuple[Classifier, int] | None = None
        self._parts: list[_Part] = []
        scanned = self._share_out(self._scan, len(self._files))
        for number, (blocks, _) in enumerate(scanned):
            first_row = 0
            for block in map(Block._make, blocks):
                self._parts.append(_Part(number, block, first_row))
                first_row += block.rows
        self.sizes = [part.block.rows for part in self._parts]
        if not self.sizes:
            others = f" or in the {len(self._files) - 1} other files" if len(self._files) > 1 else ""
            raise DataError(f"There are no rows in {self._files[0].url}{others}.")
        if sparse := [number for number, (blocks, is_sparse) in enumerate(scanned) if blocks and is_sparse]:
            self._check_sparse_names(sparse, reading.names)

    @property
    def rows(self) -> int:
        return sum(self.sizes)

    def read(self, number: int, columns: Columns) -> Iterator[pa.RecordBatch]:
        rows = 0
        for batch, _ in self._chosen(self._parts[number], columns):
            if (rows := rows + len(batch)) > self.sizes[number]:
                break
            yield batch
        if rows != self.sizes[number]:
            raise DataError(
                f"{self._place(self._parts[number], 0)}: other rows are chosen than were counted."
            )

    def apply(
        self, number: int, columns: Columns, function: Callable[[pa.RecordBatch], Any]
    ) -> Iterator[Any]:
        """`function` of each batch of a block."""
        part = self._parts[number]
        for batch, rows in self._chosen(part, columns):
            with self._naming(part, rows):
                result = function(batch)
            yield result

    def survey(self, columns: Columns, function: Callable[[pa.RecordBatch], Any]) -> list[Any]:
        """`function` of every batch, from all workers. Its results must fit in JSON."""
        found = self._share_out(lambda number: list(self.apply(number, columns, function)), len(self._parts))
        return [result for results in found for result in results]

    def without_bad_rows(self, columns: Columns, check: Callable[[pa.RecordBatch], Any], most: int) -> Self:
        """Leave out up to `most` rows that are malformed, or that `check` raises `BadValueError` for."""
        seen_here: list[int] = []

        def find(number: int) -> list[tuple[int, str]]:
            part, found = self._parts[number], []
            for batch, rows in self._stored(part, columns):
                with self._naming(part, rows):
                    for row, problem in _bad_rows(batch, check):
                        found.append((int(rows[row]), problem))
                        seen_here.append(row)
                        if len(seen_here) > most:
                            raise self._too_many(part, *found[-1], most)
            return found

        found = list(zip(self._parts, self._share_out(find, len(self._parts)), strict=True))
        if bad := [(part, row, problem) for part, rows in found for row, problem in rows]:
            if len(bad) > most:
                raise self._too_many(*bad[most], most)
            part, row, problem = bad[0]
            self._reporter.say(
                f"Leaving out {len(bad):,} bad rows, such as {self._place(part, row)}: {problem}"
            )
        parts = [part._replace(bad=[row for row, _ in rows]) for part, rows in found]
        return self._with(parts, [part.block.rows - len(part.bad) for part in parts], None)

    def divide(self, classify: Classifier, classes: int) -> list[Self]:
        """A source for each class. Rows are classified again when they are read, and not remembered."""

        def count(number: int) -> list[int]:
            found = (
                kinds for _, _, kinds in self._classified(self._parts[number], classify.columns, classify)
            )
            return [
                int(n) for n in sum((np.bincount(k, minlength=classes) for k in found), np.zeros(classes))
            ]

        counts = self._share_out(count, len(self._parts))
        return [self._with(self._parts, [row[k] for row in counts], (classify, k)) for k in range(classes)]

    def name_files(self, numbers: Iterable[int]) -> str:
        urls = sorted({self._files[self._parts[number].file].url for number in numbers})
        return ", ".join(urls[:20]) + (f" and {len(urls) - 20} more" if len(urls) > 20 else "")

    def locate(self, number: int, row: int, columns: Columns) -> str:
        """Where one of the rows that `read` gives for these columns is."""
        part = self._parts[number]
        for _, rows in self._chosen(part, columns):
            if row < len(rows):
                return self._place(part, rows[row])
            row -= len(rows)
        raise IndexError(row)

    def _scan(self, number: int) -> tuple[list[Block], bool]:
        file, blocks = self._open(number), []
        for block in file.scan():
            blocks.append(block)
            self._reporter.pulse()
        return blocks, file.format.is_sparse

    def _share_out(self, function: Callable[[int], Any], count: int) -> list[Any]:
        team = self._team
        with ThreadPoolExecutor(_THREADS) as pool:
            everyone = team.gather(list(pool.map(function, range(team.rank, count, team.size))))
        return [everyone[number % team.size][number // team.size] for number in range(count)]

    def _check_sparse_names(self, numbers: list[int], names: Sequence[str]) -> None:
        files = (self._open(number) for number in numbers)
        stretches = ((file, found) for file in files for found in chain([[]], file.format.names()))
        lacking, seen = list(names), set()
        for file, found in islice(stretches, _SEARCHED_STRETCHES):
            seen.update(found)
            if not (lacking := [name for name in file.lacking(lacking) if name not in seen]):
                return
        for _ in self.read(0, Columns(names)):  # rows that cannot be parsed are the likelier cause
            pass
        raise DataError(
            f"No row of {self._files[numbers[0]].url}, or of those that follow it, "
            f'has a column "{lacking[0]}". {suggest(lacking[0], sorted(seen))}'
        )

    def _with(self, parts: list[_Part], sizes: list[int], choice: tuple[Classifier, int] | None) -> Self:
        other = copy.copy(self)
        other._parts = [part for part, size in zip(parts, sizes, strict=True) if size]
        other.sizes, other._choice = list(filter(None, sizes)), choice
        return other

    def _stored(self, part: _Part, columns: Columns) -> Iterator[tuple[pa.RecordBatch | Malformed, Array]]:
        """Batches with their rows' places in the block, here and below."""
        done, expected = 0, part.block.rows
        for batch in self._open(part.file).read(part.block, columns):
            rows = np.arange(done, done := done + (1 if isinstance(batch, Malformed) else len(batch)))
            if done > expected:
                break
            self._reporter.pulse()
            yield batch, rows
        if done != expected:
            raise DataError(f"{self._place(part, 0)}: expected {expected} rows from here, found {done}.")

    def _good(self, part: _Part, columns: Columns) -> Iterator[tuple[pa.RecordBatch, Array]]:
        for batch, rows in self._stored(part, columns):
            good = np.isin(rows, part.bad, invert=True) if part.bad else None
            if good is not None and not good.any():
                continue
            if isinstance(batch, Malformed):
                raise DataError(f"{self._place(part, rows[0])}: {batch.problem}")
            yield (batch, rows) if good is None else (batch.filter(good), rows[good])

    def _classified(
        self, part: _Part, columns: Columns, classify: Classifier
    ) -> Iterator[tuple[pa.RecordBatch, Array, Array]]:
        for batch, rows in self._good(part, columns | classify.columns):
            with self._naming(part, rows):
                kinds = classify(batch, part.file, part.first_row + rows)
            yield batch, rows, kinds

    def _chosen(self, part: _Part, columns: Columns) -> Iterator[tuple[pa.RecordBatch, Array]]:
        if self._choice is None:
            yield from self._good(part, columns)
            return
        classify, wanted = self._choice
        for batch, rows, kinds in self._classified(part, columns, classify):
            if (chosen := kinds == wanted).any():
                yield batch.filter(chosen), rows[chosen]

    def _place(self, part: _Part, row: int) -> str:
        file = self._open(part.file)
        return f"{file.url}, {file.format.locate(part.block, row)}"

    def _too_many(self, part: _Part, row: int, problem: str, most: int) -> DataError:
        return DataError(
            f"{self._place(part, row)}: {problem} That is more than data.max_bad_rows, {most:,}."
        )

    @contextmanager
    def _naming(self, part: _Part, rows: Array) -> Iterator[None]:
        try:
            yield
        except BadValueError as error:
            raise DataError(f"{self._place(part, rows[error.row])}: {error}") from None


def _bad_rows(
    batch: pa.RecordBatch | Malformed, check: Callable[[pa.RecordBatch], Any]
) -> Iterator[tuple[int, str]]:
    if isinstance(batch, Malformed):
        yield 0, batch.problem
        return
    unchecked = [range(len(batch))]
    while unchecked:
        rows = unchecked.pop()
        try:
            check(batch.slice(rows.start, len(rows)))
        except BadValueError as error:
            if error.whole_column:
                raise BadValueError(rows[error.row], str(error)) from None
            yield rows[error.row], str(error)
            # Halved, so that many bad rows do not each cost a pass over all that follow.
            before, after = rows[: error.row], rows[error.row + 1 :]
            unchecked += filter(None, (after[len(after) // 2 :], after[: len(after) // 2], before))
