"""Which worker owns a key, and moving vectors between a batch's places and its distinct keys.

A *place* is an index into the distinct keys or into a table's rows; -1 is "none" and reads as zeros.
"""

from typing import NamedTuple

import numpy as np

from starloom.feed.keys import MISSING
from starloom.jit import Array, inline, kernel, prefetch

_U = np.uint64

#: How many entries ahead a loop starts loading the memory that it will need.
AHEAD = 16


class Distinct(NamedTuple):
    #: Grouped by owner: worker r owns `keys[bounds[r] : bounds[r + 1]]`.
    keys: Array
    bounds: Array
    #: How often each occurs.
    counts: Array
    #: Where each of the given keys is among them.
    places: Array


def key_range(part: int, parts: int) -> tuple[int, int]:
    """The first and last key of one of `parts` equal shares, such as the keys that a worker owns."""
    first, following = (-(-(p << 32) // parts) << 32 for p in (part, part + 1))
    return first, following - 1


@inline
def share_of(key: np.uint64, parts: int) -> np.uint64:
    return ((key >> _U(32)) * _U(parts)) >> _U(32)


def distinct(keys: Array, workers: int = 1) -> Distinct:
    return Distinct(*_distinct(keys, workers))


@kernel
def _distinct(keys: Array, workers: int) -> tuple[Array, Array, Array, Array]:
    size = 16
    while size < 2 * len(keys):
        size *= 2
    slots, mask = np.zeros(size, np.uint32), _U(size - 1)
    # Entry 0 stands for the missing key, and takes the place of any key whose slot is empty.
    found, counts = np.zeros(len(keys) + 2, _U), np.zeros(len(keys) + 2, np.int32)
    places, count = np.empty(len(keys), np.int32), np.uint32(1)
    for i in range(len(keys)):
        key = keys[i]
        prefetch(slots, keys[_U(min(i + AHEAD, len(keys) - 1))] & mask)
        if key == MISSING:
            places[i] = -1
            continue
        slot = key & mask
        found[0] = key
        while found[slots[slot]] != key:
            slot = (slot + _U(1)) & mask
        # Written without a branch, since whether a key is new cannot be predicted.
        entry = slots[slot]
        is_new = np.uint32(entry == 0)
        entry = np.uint32(entry + is_new * count)
        slots[slot], found[entry], places[i] = entry, key, entry - 1
        counts[entry] += 1
        count = np.uint32(count + is_new)
    found, counts = found[1:count], counts[1:count]
    if workers == 1:
        return found, np.array([0, len(found)]), counts, places

    bounds = np.zeros(workers + 1, np.int64)
    for key in found:
        bounds[share_of(key, workers) + _U(1)] += 1
    bounds = np.cumsum(bounds)
    cursors, moved = bounds.copy(), np.full(len(found) + 1, -1, np.int32)
    grouped, grouped_counts = np.empty_like(found), np.empty_like(counts)
    for i, key in enumerate(found):
        owner = share_of(key, workers)
        to = _U(cursors[owner])
        cursors[owner] += 1
        grouped[to], grouped_counts[to], moved[i + 1] = key, counts[i], to
    for i in range(len(places)):
        places[i] = moved[_U(places[i] + 1)]
    return grouped, bounds, grouped_counts, places


@kernel
def gather(source: Array, places: Array, out: Array) -> None:
    """`out[i]` becomes the start of `source[places[i]]`."""
    for i in range(len(places)):
        prefetch(source, places[_U(min(i + AHEAD, len(places) - 1))])
        place = places[i]
        if place < 0:
            out[i] = 0
        else:
            for d in range(out.shape[1]):
                out[i, d] = source[_U(place), d]


@kernel
def scatter_add(source: Array, places: Array, out: Array) -> None:
    """Add `source[i]` to `out[places[i]]`, in order."""
    for i in range(len(places)):
        prefetch(out, places[_U(min(i + AHEAD, len(places) - 1))])
        place = places[i]
        if place >= 0:
            for d in range(out.shape[1]):
                out[_U(place), d] += source[i, d]


@kernel
def pool(source: Array, places: Array, offsets: Array, scales: Array, out: Array) -> None:
    """`out[i]` becomes the sum of the vectors in list `i`, each multiplied by its own scale."""
    for i in range(len(out)):
        out[i] = 0
        for j in range(offsets[i], offsets[i + 1]):
            place, scale = _U(places[j]), scales[j]
            for d in range(out.shape[1]):
                out[i, d] += scale * source[place, d]


@kernel
def unpool(source: Array, places: Array, offsets: Array, scales: Array, out: Array) -> None:
    """The gradient of `pool`, added to `out`."""
    for i in range(len(source)):
        for j in range(offsets[i], offsets[i + 1]):
            place, scale = _U(places[j]), scales[j]
            for d in range(out.shape[1]):
                out[place, d] += scale * source[i, d]
