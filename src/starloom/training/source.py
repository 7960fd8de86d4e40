"""A snapshot's files as numbered blocks of rows."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import pyarrow as pa

from starloom.errors import DataError
from starloom.spec.snapshot import File, Snapshot
from starloom.storage.blocks import Block, Columns
from starloom.storage.formats import format_of
from starloom.storage.stores import Stores
from starloom.training.communicator import Communicator
from starloom.training.reporter import Reporter


class Source:
    def __init__(
        self, snapshot: Snapshot, stores: Stores, columns: Columns, team: Communicator, reporter: Reporter
    ) -> None:
        """Find the blocks, each worker scanning a share of the files for `columns`."""
        self._stores = stores
        files = snapshot.files

        def scan(number: int) -> list[tuple[int, Block]]:
            file, found = files[number], []
            store = stores.at(file.url)
            for block in format_of(store, file).scan(store, file, columns):
                found.append((number, block))
                reporter.pulse()
            return found

        with ThreadPoolExecutor(8) as pool:
            mine = list(chain.from_iterable(pool.map(scan, range(team.rank, len(files), team.size))))
        everyone = sorted(chain.from_iterable(team.gather(mine)), key=lambda pair: pair[0])
        self._blocks: list[tuple[File, Block]] = [
            (files[number], Block(*block)) for number, block in everyone
        ]
        self.sizes = [block.rows for _, block in self._blocks]
        self.rows = sum(self.sizes)
        if not self.rows:
            others = f" or in the {len(files) - 1} other files" if len(files) > 1 else ""
            raise DataError(f"There are no rows in {files[0].url}{others}.")

    def read(self, number: int, columns: Columns) -> Iterator[pa.RecordBatch]:
        file, block = self._blocks[number]
        store, rows = self._stores.at(file.url), 0
        for batch in format_of(store, file).read(store, file, block, columns):
            rows += batch.num_rows
            if rows > block.rows:
                break
            yield batch
        if rows != block.rows:
            raise DataError(f"{self.locate(number, 0)}: expected {block.rows} rows from here, found {rows}.")

    def name_files(self, numbers: Iterable[int]) -> str:
        urls = sorted({self._blocks[number][0].url for number in numbers})
        return ", ".join(urls[:20]) + (f" and {len(urls) - 20} more" if len(urls) > 20 else "")

    def locate(self, number: int, row: int) -> str:
        file, block = self._blocks[number]
        store = self._stores.at(file.url)
        return f"{file.url}, {format_of(store, file).locate(store, file, block, row)}"
