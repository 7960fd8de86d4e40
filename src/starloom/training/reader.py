"""Reading a worker's slices of the global batches, holding one window of each stream."""

import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from starloom.errors import DataError
from starloom.storage.formats.base import Columns
from starloom.training.order import Order, Run
from starloom.training.source import BadValueError, Source

T = TypeVar("T")

#: Decoded samples: NumPy or Arrow arrays that have one entry for each row.
Rows = dict[str, Any]


class Decoder(Protocol):
    columns: Columns

    def __call__(self, batch: pa.RecordBatch) -> Rows: ...


class Reader:
    def __init__(self, source: Source, order: Order, decode: Decoder) -> None:
        self._order = order
        self._streams = [_StreamReader(source, order, i, decode) for i in range(len(order.streams))]

    def read(self, start: int, stop: int, rank: int = 0, workers: int = 1) -> Rows | None:
        """A worker's slice of a global batch, or None if it is empty. Batches go in rising order."""
        pieces = [self._streams[run.stream].take(run) for run in self._order.runs(start, stop, rank, workers)]
        return _concatenate(pieces) if pieces else None


class _StreamReader:
    def __init__(self, source: Source, order: Order, number: int, decode: Decoder) -> None:
        self._source, self._order, self._number, self._decode = source, order, number, decode
        self._stream = order.streams[number]
        self._window, self._shuffled = range(0), np.arange(0)
        self._rows: Rows = {}
        # The open block, its latest batch, and the stream's rows that this batch covers.
        self._place = -1
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._batch: pa.RecordBatch = None
        self._covered = range(0)

    def take(self, run: Run) -> Rows:
        if run.window != self._window:
            self._rows = {}  # frees the old window before the next is read
            self._rows = _concatenate(list(self._decoded(run.window)))
            self._window, self._shuffled = run.window, self._order.shuffled(self._number, run.window)
        chosen = self._shuffled[run.start : run.stop]
        return {
            name: array.take(chosen, axis=0) if isinstance(array, np.ndarray) else array.take(chosen)
            for name, array in self._rows.items()
        }

    def _decoded(self, window: range) -> Iterator[Rows]:
        row = window.start
        while row < window.stop:
            self._seek(row)
            count = min(window.stop, self._covered.stop) - row
            try:
                yield self._decode(self._batch.slice(row - self._covered.start, count))
            except BadValueError as error:
                within = row + error.row - self._stream.starts[self._place]
                where = self._source.locate(self._stream.blocks[self._place], within, self._decode.columns)
                raise DataError(f"{where}: {error}") from None
            row += count

    def _seek(self, row: int) -> None:
        if (place := self._stream.place_of(row)) != self._place:
            self._place, self._batches = (
                place,
                self._source.read(self._stream.blocks[place], self._decode.columns),
            )
            self._covered = range(self._stream.starts[place], self._stream.starts[place])
        while row >= self._covered.stop:
            self._batch = next(self._batches)
            self._covered = range(self._covered.stop, self._covered.stop + self._batch.num_rows)


def _concatenate(pieces: list[Rows]) -> Rows:
    if len(pieces) == 1:
        return pieces[0]
    return {
        name: (np.concatenate if isinstance(first, np.ndarray) else pa.concat_arrays)(
            [p[name] for p in pieces]
        )
        for name, first in pieces[0].items()
    }


def prefetched(items: Iterable[T], depth: int) -> Iterator[T]:
    """Produce `items` in another thread, at most `depth` ahead. Errors arrive in their turn."""
    ready: queue.Queue[list[T] | BaseException] = queue.Queue(depth)
    abandoned = threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put([item])
                if abandoned.is_set():
                    return
            ready.put([])
        except BaseException as error:
            ready.put(error)

    threading.Thread(target=produce, name="prefetch", daemon=True).start()
    try:
        while message := ready.get():
            if isinstance(message, BaseException):
                raise message
            yield message[0]
    finally:
        abandoned.set()
        while not ready.empty():
            ready.get()
