"""One worker's share of the embeddings of one dim: weights, optimizer state and admission."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from itertools import product, zip_longest

import numpy as np

from starloom.feed import routing
from starloom.feed.keys import mix
from starloom.feed.optimizers import RowOptimizer
from starloom.feed.rows import Frozen, Rows, recency_of
from starloom.jit import Array, kernel
from starloom.storage.checkpoints import Checkpoint, Piece
from starloom.training.reader import prefetched

#: A new row's weights are uniform within this distance of zero.
FIRST_SPREAD = 0.01

#: Writing a part holds a few copies of it.
_PART_BYTES = 8 * 2**20


class Table:
    def __init__(self, dim: int, optimizer: RowOptimizer | None, seed: int = 0, min_count: int = 1) -> None:
        """Without an optimizer the table holds only weights, and can only be read."""
        self.dim, self._optimizer, self._min_count = dim, optimizer, min_count
        self._seed = np.uint64(seed)
        self._first_state = np.repeat(np.array(optimizer.first_state if optimizer else (), np.float32), dim)
        self.rows = Rows(dim + len(self._first_state))
        #: How often each key that has no row yet has been seen.
        self.candidates = Rows(1)

    def lookup(self, keys: Array, counts: Array, step: int) -> Array:
        """The rows of a training step's distinct keys, admitting new ones. -1 for the rest."""
        rows = self.rows.find(keys)
        new = np.flatnonzero(rows < 0)
        if self._min_count > 1:
            new = new[self._admit(keys[new], counts[new], step)]
        rows[new] = added = self.rows.add(keys[new])
        _initialise(self.rows.values, added, keys[new], self._seed, self._first_state)
        self.rows.touch(rows, step)
        return rows

    def vectors(self, rows: Array) -> Array:
        out = np.empty((len(rows), self.dim), np.float32)
        routing.gather(self.rows.values, rows, out)
        return out

    def update(self, rows: Array, gradients: Array, step: int, rate_scale: float) -> None:
        assert self._optimizer
        self._optimizer.update(self.rows.values, rows, gradients, step, rate_scale)

    def freeze(self, rank: int, workers: int, since: int = 0) -> tuple[Iterator[Piece], list[Frozen]]:
        """The rows touched after a step, as they are now, and what to release when they have been read."""
        rows, candidates, floor = self.rows.freeze(since), self.candidates.freeze(since), self.rows.floor

        def pieces() -> Iterator[Piece]:
            for span, keys, steps, values in rows.slices(rank, workers, _PART_BYTES):
                weights, state = (part.copy() for part in np.hsplit(values, [self.dim]))
                yield Piece(
                    f"table-{self.dim}", {"keys": keys, "steps": steps, "weights": weights}, span, floor
                )
                # Apart, so that a predictor does not even fetch it.
                if state.shape[1]:
                    yield Piece(f"state-{self.dim}", {"state": state}, span)
            for span, keys, steps, values in candidates.slices(rank, workers, _PART_BYTES):
                if len(keys):
                    yield Piece(
                        f"candidates-{self.dim}", {"keys": keys, "steps": steps, "counts": values}, span
                    )

        return pieces(), [rows, candidates]

    def load(self, layers: Sequence[Checkpoint], rank: int, workers: int) -> Iterator[None]:
        """Read this worker's share of some layers into an empty table, yielding after each part."""
        owned, dim = routing.key_range(rank, workers), self.dim
        floor = self.rows.floor = self.candidates.floor = layers[-1].floor(f"table-{dim}")
        sources = [(self.rows, ["table"], ["weights"])]
        if self._optimizer:
            has_state = bool(len(self._first_state))
            sources = [
                (self.rows, ["table", "state"], ["weights", "state"][: 1 + has_state]),
                (self.candidates, ["candidates"], ["counts"]),
            ]

        def parts() -> Iterator[tuple[Rows, list[Array], bool]]:
            for layer, (rows, groups, names) in product(layers, sources):
                # Format 1 has no parts for the state, which lies with the weights.
                for found in zip_longest(*(layer.arrays(f"{group}-{dim}", owned) for group in groups)):
                    part = ChainMap(*filter(None, found))
                    yield rows, [part[name] for name in ("keys", "steps", *names)], layer is layers[0]

        for rows, (keys, steps, *values), are_new in prefetched(parts(), depth=2):
            wanted = (keys >= owned[0]) & (keys <= owned[1]) & (recency_of(keys, steps) >= floor)
            arrays = [keys, steps, np.hstack(values)]
            rows.put(*(arrays if wanted.all() else [a[wanted] for a in arrays]), are_new=are_new)
            yield

    def _admit(self, keys: Array, counts: Array, step: int) -> Array:
        """Count sightings of keys that have no row. True for those that have now had enough."""
        places = self.candidates.find(keys)
        seen = counts + np.where(places < 0, 0, self.candidates.values[places.clip(0), 0])
        admitted = seen >= self._min_count
        first_seen = (places < 0) & ~admitted
        places[first_seen] = self.candidates.add(keys[first_seen])
        self.candidates.touch(places, step)
        # An admitted key's count starts again, in case its row is evicted before this entry is.
        self.candidates.values[places[places >= 0], 0] = np.where(admitted, 0, seen)[places >= 0]
        return np.asarray(admitted)


@kernel
def _initialise(values: Array, rows: Array, keys: Array, seed: np.uint64, first_state: Array) -> None:
    """Weights are a function of key and seed, so they do not depend on which worker made the row."""
    dim = values.shape[1] - len(first_state)
    for i in range(len(rows)):
        row, bits = values[rows[i]], keys[i] ^ mix(seed)
        for d in range(dim):
            unit = np.float32(np.int32(mix(bits + np.uint64(d)) >> np.uint64(40))) * np.float32(2.0**-23)
            row[d] = (unit - np.float32(1)) * np.float32(FIRST_SPREAD)
        for d in range(len(first_state)):
            row[np.uint64(dim + d)] = first_state[d]
