"""Reading a worker's slices of the global batches, holding a window or two of each stream."""

import os
import queue
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, Generic, Protocol, TypeVar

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
    def __init__(self, source: Source, order: Order, decode: Decoder, *, ahead: bool = False) -> None:
        """With `ahead`, each stream's next window is decoded while this one is used."""
        self._order = order
        pool = ThreadPoolExecutor(min(len(order.streams), len(os.sched_getaffinity(0))), "decode")
        self._streams = [_StreamReader(source, order, i, decode, pool) for i in range(len(order.streams))]
        self._ahead = ahead

    def read(self, start: int, stop: int, rank: int = 0, workers: int = 1) -> Rows | None:
        """A worker's slice of a global batch, or None if it is empty. Batches go in rising order."""
        runs = list(self._order.runs(start, stop, rank, workers))
        for run in runs:
            self._streams[run.stream].ask_for(run.window)
        pieces = [self._streams[run.stream].take(run) for run in runs]
        for run in runs if self._ahead else ():
            if run.window.stop < self._order.streams[run.stream].rows:
                self._streams[run.stream].ask_for(self._order.window_at(run.stream, run.window.stop))
        return concatenate(pieces) if pieces else None


class _StreamReader:
    def __init__(self, source: Source, order: Order, number: int, decode: Decoder, pool: Executor) -> None:
        self._source, self._order, self._number, self._decode = source, order, number, decode
        self._stream, self._pool = order.streams[number], pool
        self._window, self._shuffled = range(0), np.arange(0)
        self._rows: Rows = {}
        self._coming: tuple[range, Future[Rows]] | None = None
        # The open block, its latest batch, and the stream's rows that this batch covers.
        self._place = -1
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._batch: pa.RecordBatch = None
        self._covered = range(0)

    def ask_for(self, window: range) -> None:
        """Start decoding a later window, unless one is on its way: they share the open block."""
        if window.stop > self._window.stop and self._coming is None:
            self._coming = window, self._pool.submit(lambda: concatenate(list(self._decoded(window))))

    def take(self, run: Run) -> Rows:
        while run.window != self._window:
            self.ask_for(run.window)
            assert self._coming
            (self._window, decoded), self._coming, self._rows = self._coming, None, {}
            self._rows, self._shuffled = decoded.result(), self._order.shuffled(self._number, self._window)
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


def concatenate(pieces: list[Rows]) -> Rows:
    if len(pieces) == 1:
        return pieces[0]
    return {
        name: (np.concatenate if isinstance(first, np.ndarray) else pa.concat_arrays)(
            [p[name] for p in pieces]
        )
        for name, first in pieces[0].items()
    }


class Prefetcher(Generic[T]):
    """Produces `items` in another thread, at most `depth` ahead. Errors arrive in their turn."""

    def __init__(self, items: Iterable[T], depth: int) -> None:
        self._ready: queue.Queue[list[T] | BaseException] = queue.Queue(depth)
        self._abandoned = threading.Event()
        threading.Thread(target=self._produce, args=(items,), name="prefetch", daemon=True).start()

    def take(self, seconds: float | None = None) -> T | None:
        """None at the end, or if nothing came in time."""
        try:
            message = self._ready.get(timeout=seconds)
        except queue.Empty:
            return None
        if isinstance(message, BaseException):
            raise message
        return message[0] if message else None

    def close(self) -> None:
        self._abandoned.set()
        while not self._ready.empty():
            self._ready.get()

    def _produce(self, items: Iterable[T]) -> None:
        try:
            for item in items:
                self._ready.put([item])
                if self._abandoned.is_set():
                    return
            self._ready.put([])
        except BaseException as error:
            self._ready.put(error)


def prefetched(items: Iterable[T], depth: int) -> Iterator[T]:
    with closing(Prefetcher(items, depth)) as ahead:
        while (item := ahead.take()) is not None:
            yield item
