"""A collision-free map from keys to rows of floats, which grows without copying."""

import mmap
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import psutil

from starloom.feed.routing import AHEAD, key_range, share_of
from starloom.jit import Array, inline, kernel, prefetch

_U = np.uint64
_KEY, _STEP = 0, 1
_MAP_NORESERVE = 0x4000
_MEMORY = psutil.virtual_memory().total

#: Beside its floats, a row has a key, a step and at most four slots of the index.
OVERHEAD_BYTES = 32

#: What `Frozen.saved` holds for a row that has been written out, or need not be.
_WRITTEN = -1
#: How many rows the reader of a snapshot scans, or copies, at a time. Training may have to wait for that.
_SCANNED_ROWS, _COPIED_ROWS = 2**17, 2**12


def _reserve(rows: int, width: int, dtype: type) -> Array:
    """Zeros that take memory only as they are written to."""
    size = max(1, rows * width * np.dtype(dtype).itemsize)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    with suppress(OSError):  # only a hint, which some kernels do not take
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray((rows, width), dtype, memory)


class Rows:
    """Rows lie in the order of arrival. An open-addressed index, at most half full, finds them."""

    def __init__(self, width: int) -> None:
        self.count = 0
        # Room for as many rows as the machine could hold, so the arrays never move.
        capacity = min(_MEMORY // (4 * width + 16), 2**31 - 2)
        self.values = _reserve(capacity, width, np.float32)
        #: Each row's key, and the step that last touched it.
        self._marks = _reserve(capacity, 2, _U)
        self._slots = np.zeros(16, np.uint32)
        self._frozen: Frozen | None = None
        #: Every row whose recency was below this has been evicted, so this one number tells which.
        self.floor = 0
        #: Seconds that changes have spent on keeping a snapshot whole.
        self.stalled = 0.0

    @property
    def keys(self) -> Array:
        return self._marks[: self.count, _KEY]

    @property
    def bytes(self) -> int:
        return self.count * self.row_bytes

    @property
    def row_bytes(self) -> int:
        return int(4 * self.values.shape[1] + OVERHEAD_BYTES)

    def find(self, keys: Array) -> Array:
        """The row of each key, or -1."""
        return _find(self._slots, self._marks, keys)

    def add(self, keys: Array) -> Array:
        """Make rows for distinct keys that have none. The caller fills in their values."""
        first, self.count = self.count, self.count + len(keys)
        if self.count > len(self.values):
            raise MemoryError("The embedding rows no longer fit. Set embeddings.max_memory, or add workers.")
        self._marks[first : self.count, _KEY] = keys
        if 2 * self.count > len(self._slots):
            self._reindex()
        else:
            _index(self._slots, self._marks, first, self.count)
        return np.arange(first, self.count, dtype=np.int32)

    def touch(self, rows: Array, step: int) -> None:
        """Mark rows as used by a step. This must come before any change to their values."""
        if self._frozen:
            with self._stalling():
                self._frozen.preserve(rows)
        _stamp(self._marks, rows, _U(step))

    def put(self, keys: Array, steps: Array, values: Array, *, are_new: bool = False) -> None:
        """Set the rows of distinct keys, whether or not they are there."""
        rows = np.full(len(keys), -1, np.int32) if are_new else self.find(keys)
        new = np.flatnonzero(rows < 0)
        rows[new] = self.add(keys[new])
        _put(self._marks, self.values, rows, steps, values)

    def contents(self, start: int = 0, stop: int | None = None) -> tuple[Array, Array, Array]:
        """The keys, steps and values of a run of rows, as `put` takes them."""
        keys, steps = self._marks[: self.count][start:stop].T.copy()
        return keys, steps, self.values[: self.count][start:stop]

    def make_room(self, more: int) -> None:
        """Grow the index ahead of need, while another thread may go on finding rows."""
        if 2 * (self.count + more) > len(self._slots):
            self._slots = self._new_index(self.count + more)

    def find_recent(self, keys: Array, floor: int) -> Array:
        """As `find`, but as if the rows below this recency had been evicted."""
        rows = self.find(keys)
        if floor > self.floor:
            _hide_below(self._marks, rows, _U(floor))
        return rows

    def count_below(self, recency: int) -> int:
        return _count_below(self._marks[: self.count], _U(recency))

    def count_recency(self, prefix: int, shift: int) -> Array:
        """A histogram of 16 bits of recency, from `shift` up, over rows whose higher bits are `prefix`."""
        return _count_recency(self._marks[: self.count], _U(prefix), _U(shift))

    def evict(self, recency: int) -> None:
        """Drop the rows whose recency is lower than this. Waits until no snapshot is being read."""
        self.floor = max(self.floor, recency)
        if not self.count_below(recency):
            return
        if self._frozen:
            with self._stalling():
                self._frozen.released.wait()
        self.count = _compact(self._marks, self.values, self.count, _U(recency))
        self._reindex()

    def freeze(self, since: int = 0) -> "Frozen":
        """The rows touched after a step, as they are now. This costs a copy only of rows changed later."""
        scratch = (self._frozen and self._frozen.spare) or _Scratch(self.values.shape)
        self._frozen = Frozen(self._marks[: self.count], self.values[: self.count], since, scratch)
        return self._frozen

    @contextmanager
    def _stalling(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.stalled += time.perf_counter() - began

    def _reindex(self) -> None:
        # The index is rebuilt from the keys, so the old one can go first.
        self._slots = self._slots[:0].copy()
        self._slots = self._new_index(self.count)

    def _new_index(self, room: int) -> Array:
        slots = _reserve(max(16, 1 << (2 * room).bit_length()), 1, np.uint32).reshape(-1)
        _index(slots, self._marks, 0, self.count)
        return slots


class _FairLock:
    """For two threads. With a plain lock, one that takes it again at once could keep the other out."""

    def __init__(self) -> None:
        self._door, self._room = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._door:
            self._room.acquire()

    def __exit__(self, *_: object) -> None:
        self._room.release()


class _Scratch:
    def __init__(self, shape: tuple[int, ...]) -> None:
        #: For each row: 0 if unchanged, `_WRITTEN`, or one more than its place in what was set aside.
        self.saved = _reserve(shape[0], 1, np.int32).reshape(-1)
        self.aside = _reserve(shape[0], 2, _U), _reserve(shape[0], shape[1], np.float32)


class Frozen:
    """A copy-on-write snapshot: before a row changes, its old value is set aside."""

    def __init__(self, marks: Array, values: Array, since: int, scratch: _Scratch) -> None:
        self._marks, self._values, self._since = marks, values, _U(since)
        self._lock = _FairLock()
        self.released = threading.Event()
        self._saved, self._aside = scratch.saved[: len(marks)], scratch.aside
        #: Deltas follow each other closely, and fresh pages would cost training more than the copies do.
        self.spare: _Scratch | None = None
        self._scratch = scratch if since else None
        self._used = 0

    def preserve(self, rows: Array) -> None:
        with self._lock:
            if not self.released.is_set():
                self._used = _set_aside(
                    self._marks, self._values, rows, self._saved, *self._aside, self._used, self._since
                )

    def slices(
        self, share: int, shares: int, most_bytes: int
    ) -> Iterator[tuple[tuple[int, int], Array, Array, Array]]:
        """Ranges of keys with their keys, steps and values, sorted by key.

        The rows must all lie in `key_range(share, shares)`.
        """
        order = self._chosen()
        pieces = max(1, -(-len(order) * (self._values.strides[0] + self._marks.strides[0]) // most_bytes))
        order, bounds = _group(self._marks, order, shares * pieces, share * pieces, pieces)
        for piece in range(pieces):
            rows = order[bounds[piece] : bounds[piece + 1]]
            keys = self._marks[rows, _KEY]
            by_key = np.argsort(keys)
            yield key_range(share * pieces + piece, shares * pieces), keys[by_key], *self._read(rows[by_key])

    def _read(self, rows: Array) -> tuple[Array, Array]:
        steps, values = np.empty(len(rows), _U), np.empty((len(rows), self._values.shape[1]), np.float32)
        for start in range(0, len(rows), _COPIED_ROWS):
            some = slice(start, start + _COPIED_ROWS)
            with self._lock:
                _read(
                    self._marks,
                    self._values,
                    rows[some],
                    self._saved,
                    *self._aside,
                    steps[some],
                    values[some],
                )
        return steps, values

    def _chosen(self) -> Array:
        rows, count = np.empty(len(self._marks), np.int32), 0
        for start in range(0, len(rows), _SCANNED_ROWS):
            with self._lock:
                stop = min(start + _SCANNED_ROWS, len(rows))
                count = _choose(self._marks, self._saved, start, stop, self._since, rows, count)
        return rows[:count]

    def release(self) -> None:
        with self._lock:
            self.released.set()
        if self._scratch:
            self._saved.fill(0)
        self.spare, self._scratch, self._saved = self._scratch, None, np.zeros(0, np.int32)
        self._aside = self._marks[:0], self._values[:0]


def recency_at(step: int) -> int:
    """The lowest recency of a row that was touched at this step."""
    return step << 32


def recency_of(keys: Array, steps: Array) -> Array:
    return np.asarray(steps << _U(32) | keys & _U(0xFFFFFFFF))


@inline
def _recency(marks: Array, row: int) -> np.uint64:
    """Orders rows by last use, and those of one step by bits of their key."""
    return _U((marks[row, _STEP] << _U(32)) | (marks[row, _KEY] & _U(0xFFFFFFFF)))


@kernel
def _find(slots: Array, marks: Array, keys: Array) -> Array:
    rows, mask, last = np.empty(len(keys), np.int32), _U(len(slots) - 1), len(keys) - 1
    for i in range(len(keys)):
        prefetch(slots, keys[_U(min(i + 2 * AHEAD, last))] & mask)
        prefetch(marks, np.int64(slots[keys[_U(min(i + AHEAD, last))] & mask]) - 1)
        slot = keys[i] & mask
        while slots[slot] and marks[_U(slots[slot]) - _U(1), _KEY] != keys[i]:
            slot = (slot + _U(1)) & mask
        rows[i] = np.int64(slots[slot]) - 1
    return rows


@kernel
def _index(slots: Array, marks: Array, first: int, stop: int) -> None:
    mask = _U(len(slots) - 1)
    for row in range(first, stop):
        prefetch(slots, marks[min(row + AHEAD, stop - 1), _KEY] & mask)
        slot = marks[row, _KEY] & mask
        while slots[slot]:
            slot = (slot + _U(1)) & mask
        slots[slot] = row + 1


@kernel
def _stamp(marks: Array, rows: Array, step: np.uint64) -> None:
    for row in rows:
        if row >= 0:
            marks[_U(row), _STEP] = step


@kernel
def _count_recency(marks: Array, prefix: np.uint64, shift: np.uint64) -> Array:
    counts = np.zeros(1 << 16, np.int64)
    for row in range(len(marks)):
        bits = _recency(marks, row) >> shift
        counts[bits & _U(0xFFFF)] += bits >> _U(16) == prefix
    return counts


@kernel
def _count_below(marks: Array, recency: np.uint64) -> int:
    count = 0
    for row in range(len(marks)):
        count += int(_recency(marks, row) < recency)
    return count


@kernel
def _hide_below(marks: Array, rows: Array, recency: np.uint64) -> None:
    for i, row in enumerate(rows):
        if row >= 0 and _recency(marks, row) < recency:
            rows[i] = -1


@kernel
def _put(marks: Array, values: Array, rows: Array, steps: Array, source: Array) -> None:
    for i, row in enumerate(rows):
        prefetch(values, rows[min(i + AHEAD, len(rows) - 1)])
        marks[row, _STEP] = steps[i]
        _copy(source, i, values, row)


@kernel
def _compact(marks: Array, values: Array, count: int, recency: np.uint64) -> int:
    """Fill each evicted row's place with the last row."""
    for row in range(count - 1, -1, -1):
        if _recency(marks, row) < recency:
            count -= 1
            _copy(marks, count, marks, row)
            _copy(values, count, values, row)
    return count


@inline
def _copy(source: Array, row: int, target: Array, to: int) -> None:
    for column in range(source.shape[1]):
        target[_U(to), column] = source[_U(row), column]


@kernel
def _set_aside(
    marks: Array,
    values: Array,
    rows: Array,
    saved: Array,
    aside_marks: Array,
    aside_values: Array,
    used: int,
    since: np.uint64,
) -> int:
    for i, row in enumerate(rows):
        prefetch(saved, rows[min(i + AHEAD, len(rows) - 1)])
        if 0 <= row < len(saved) and saved[row] == 0:
            if marks[row, _STEP] <= since:
                saved[row] = _WRITTEN
                continue
            _copy(marks, row, aside_marks, used)
            _copy(values, row, aside_values, used)
            used += 1
            saved[row] = used
    return used


@kernel
def _choose(
    marks: Array, saved: Array, start: int, stop: int, since: np.uint64, out: Array, count: int
) -> int:
    for row in range(start, stop):
        # A row that was set aside has been stamped since, or had a late enough step before.
        if marks[_U(row), _STEP] > since and saved[_U(row)] != _WRITTEN:
            out[_U(count)] = row
            count += 1
    return count


@kernel
def _read(
    marks: Array,
    values: Array,
    rows: Array,
    saved: Array,
    aside_marks: Array,
    aside_values: Array,
    steps: Array,
    out: Array,
) -> None:
    for i, row in enumerate(rows):
        upcoming = rows[min(i + AHEAD, len(rows) - 1)]
        prefetch(saved, upcoming)
        prefetch(marks, upcoming)
        prefetch(values, upcoming)
        if saved[row]:
            steps[i] = aside_marks[saved[row] - 1, _STEP]
            _copy(aside_values, saved[row] - 1, out, i)
        else:
            steps[i] = marks[row, _STEP]
            _copy(values, row, out, i)
        saved[row] = _WRITTEN


@kernel
def _group(marks: Array, rows: Array, parts: int, first: int, count: int) -> tuple[Array, Array]:
    """A counting sort of the rows into shares `first` to `first + count` of `parts`."""
    bounds = np.zeros(count + 1, np.int64)
    for row in rows:
        bounds[np.int64(share_of(marks[row, _KEY], parts)) - first + 1] += 1
    bounds = np.cumsum(bounds)
    cursors, order = bounds.copy(), np.empty(len(rows), np.int32)
    for row in rows:
        part = np.int64(share_of(marks[row, _KEY], parts)) - first
        order[cursors[part]] = row
        cursors[part] += 1
    return order, bounds
