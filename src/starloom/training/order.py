"""The order in which one epoch visits the rows.

The order is a function of the blocks' sizes, the seed and the epoch. It does not mention workers,
so one number says how far training has come, and any number of workers can go on from there.

The blocks are shuffled and dealt into a few *streams*. Each stream is cut into *windows*, and the
rows of a window are shuffled. A global batch takes from every stream in proportion to its size.
A worker takes one slice of that batch, and so reads only the streams that fall in its slice.

Checkpoints depend on every choice made here. A change needs a new checkpoint format.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from starloom.jit import Array


class Run(NamedTuple):
    """Rows `start` to `stop` of a window after it was shuffled."""

    stream: int
    window: range
    start: int
    stop: int


class Stream:
    def __init__(self, blocks: Sequence[int], sizes: Sequence[int]) -> None:
        self.blocks = blocks
        self.starts = [0, *accumulate(sizes[block] for block in blocks)]
        self.rows = self.starts[-1]

    def place_of(self, row: int) -> int:
        """Which of the stream's blocks holds a row, counting from 0."""
        return bisect_right(self.starts, row) - 1


class Order:
    def __init__(
        self, sizes: Sequence[int], streams: int, held_rows: int, seed: Sequence[int] | None
    ) -> None:
        """`held_rows` is the sum of all streams' windows. Without a seed nothing is shuffled."""
        self._seed = seed
        blocks = self._permutation(len(sizes)).tolist()
        count = min(streams, len(blocks))
        self.streams = [Stream(blocks[i::count], sizes) for i in range(count)]
        self.rows = sum(sizes)
        self._window_rows = max(1, held_rows // max(1, count))

    def runs(self, start: int, stop: int, rank: int = 0, workers: int = 1) -> Iterator[Run]:
        """One worker's slice of the global batch that covers `start` to `stop` of the epoch."""
        skip, end = ((stop - start) * r // workers for r in (rank, rank + 1))
        for stream, (first, last) in enumerate(zip(self._taken(start), self._taken(stop), strict=True)):
            row, until = first + max(skip, 0), min(last, first + end)
            while row < until:
                window = self.window_at(stream, row)
                cut = min(until, window.stop)
                yield Run(stream, window, row - window.start, cut - window.start)
                row = cut
            skip, end = skip - (last - first), end - (last - first)

    def shuffled(self, stream: int, window: range) -> Array:
        """The window's rows, counted from its start, in the order in which they are used."""
        return self._permutation(len(window), stream, window.start >> 32, window.start & 0xFFFFFFFF)

    def blocks_between(self, start: int, stop: int) -> set[int]:
        found: set[int] = set()
        for run in self.runs(start, stop):
            stream = self.streams[run.stream]
            rows = run.window.start + self.shuffled(run.stream, run.window)[run.start : run.stop]
            found.update(stream.blocks[stream.place_of(row)] for row in rows.tolist())
        return found

    def _taken(self, rows: int) -> Iterator[int]:
        """How many of the epoch's first `rows` come from each stream. No share ever shrinks."""
        remaining = self.rows
        for stream in self.streams:
            share = rows * stream.rows // remaining
            yield share
            rows, remaining = rows - share, remaining - stream.rows

    def window_at(self, stream: int, row: int) -> range:
        size, rows = self._window_rows, self.streams[stream].rows
        # Staggered, so that the streams do not all need a new window at the same step.
        shift = size * stream // len(self.streams) if rows > size else 0
        start = (row + shift) // size * size - shift
        return range(max(start, 0), min(start + size, rows))

    def _permutation(self, size: int, *place: int) -> Array:
        if self._seed is None:
            return np.arange(size)
        # Unlike Generator, RandomState promises the same numbers in every NumPy release.
        return np.random.RandomState([*self._seed, *place]).permutation(size)
