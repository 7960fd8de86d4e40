"""The tables of all workers, used as one. There is no parameter server: each key has an owner.

A training step takes two exchanges. One brings vectors from their owners. The other returns
their gradients, and carries the next step's keys so that those need no exchange of their own.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from starloom.feed import routing
from starloom.feed.batch import Batch
from starloom.feed.layout import dims_of
from starloom.feed.optimizers import RowOptimizer
from starloom.feed.rows import Frozen, Rows
from starloom.feed.table import Table
from starloom.jit import Array
from starloom.spec.job import Spec
from starloom.storage.checkpoints import Checkpoint, Piece
from starloom.training.checkpointer import Pieces
from starloom.training.communicator import Communicator, Parcel
from starloom.training.reporter import Reporter

#: How much of a delta is copied out at once. A whole checkpoint must not add to the peak of memory.
_EAGER_BYTES = 2**27


class _Served(NamedTuple):
    """What one table lent out for a step."""

    rows: Array
    #: For each worker, which of those rows it got. None when there is one worker, who got all.
    places: list[Array] | None


class Shards:
    def __init__(self, spec: Spec, team: Communicator, reporter: Reporter, *, training: bool) -> None:
        optimizer = RowOptimizer.of(spec) if training else None
        self._tables = [
            Table(dim, optimizer, spec.training.seed, spec.embeddings.min_count) for dim in dims_of(spec)
        ]
        self._team, self._reporter = team, reporter
        self._counts_matter = training and spec.embeddings.min_count > 1
        self._served: list[_Served] = []
        self._asked: list[Parcel] | None = None
        self._gradients: list[Parcel] = []

    @property
    def stores(self) -> list[Rows]:
        return [rows for table in self._tables for rows in (table.rows, table.candidates)]

    def read(self, batch: Batch) -> dict[int, Array]:
        """The vectors of a batch's distinct keys, changing nothing. Unknown keys read as zeros."""
        asked = self._exchange(self._requests(batch))[0]
        return self._deliver(
            [
                [table.vectors(table.rows.find(parcel[2 * t])) for t, table in enumerate(self._tables)]
                for parcel in asked
            ]
        )

    def pull(self, batch: Batch, step: int) -> dict[int, Array]:
        """The same for a training step, which admits new keys."""
        asked = self._asked or self._exchange(self._requests(batch))[0]
        self._served = [
            self._serve(table, [p[2 * t] for p in asked], [p[2 * t + 1] for p in asked], step)
            for t, table in enumerate(self._tables)
        ]
        return self._deliver(
            [
                [
                    table.vectors(served.rows[served.places[worker]] if served.places else served.rows)
                    for table, served in zip(self._tables, self._served, strict=True)
                ]
                for worker in range(self._team.size)
            ]
        )

    def push(
        self, batch: Batch, gradients: dict[int, Array], following: Batch | None, sums: Sequence[Array]
    ) -> list[Array]:
        """Send gradients to their keys' owners, and sum `sums` over the workers on the way."""
        parcels = self._by_owner(batch, [(dim, gradients[dim]) for dim in batch.keys])
        if following:
            parcels = [
                [*mine, *wanted] for mine, wanted in zip(parcels, self._requests(following), strict=True)
            ]
        received, totals = self._exchange(parcels, sums)
        self._gradients = received
        self._asked = [parcel[len(self._tables) :] for parcel in received] if following else None
        return totals

    def update(self, step: int, rate_scale: float) -> None:
        """Apply the gradients that `push` brought here."""
        for t, (table, served) in enumerate(zip(self._tables, self._served, strict=True)):
            total = self._gradients[0][t]
            if served.places:
                total = np.zeros((len(served.rows), table.dim), np.float32)
                for parcel, places in zip(self._gradients, served.places, strict=True):
                    routing.scatter_add(parcel[t], places, total)
            table.update(served.rows, total, step, rate_scale)

    def freeze(self, since: int, *others: Piece) -> Pieces:
        """`others`, and then the rows touched after a step, as they are now."""
        frozen = [table.freeze(self._team.rank, self._team.size, since) for table in self._tables]
        return _releasing(
            [others, *(pieces for pieces, _ in frozen)],
            [each for _, held in frozen for each in held],
            _EAGER_BYTES if since else 0,
        )

    def load(self, checkpoint: Checkpoint) -> None:
        for table in self._tables:
            for _ in table.load(checkpoint.layers, self._team.rank, self._team.size):
                self._reporter.pulse()

    def _serve(self, table: Table, keys: list[Array], counts: list[Array], step: int) -> _Served:
        if len(keys) == 1:
            return _Served(table.lookup(keys[0], counts[0], step), None)
        merged = routing.distinct(np.concatenate(keys))
        total = np.bincount(merged.places, np.concatenate(counts)) if self._counts_matter else merged.counts
        places = np.split(merged.places, np.cumsum([len(some) for some in keys[:-1]]))
        return _Served(table.lookup(merged.keys, total, step), places)

    def _requests(self, batch: Batch) -> list[Parcel]:
        """For each owner and table: the keys, and how often each occurs if admission asks."""
        arrays = []
        for dim, found in batch.keys.items():
            arrays += [(dim, found.keys), (dim, found.counts if self._counts_matter else found.counts[:0])]
        return self._by_owner(batch, arrays)

    def _by_owner(self, batch: Batch, arrays: list[tuple[int, Array]]) -> list[Parcel]:
        cuts = {dim: list(pairwise(found.bounds.tolist())) for dim, found in batch.keys.items()}
        return [
            [array[slice(*cuts[dim][owner])] for dim, array in arrays] for owner in range(self._team.size)
        ]

    def _deliver(self, answers: list[Parcel]) -> dict[int, Array]:
        received = self._exchange(answers)[0]
        return {
            table.dim: np.concatenate([parcel[t] for parcel in received])
            if len(received) > 1
            else received[0][t]
            for t, table in enumerate(self._tables)
        }

    def _exchange(
        self, parcels: list[Parcel], sums: Sequence[Array] = ()
    ) -> tuple[list[Parcel], list[Array]]:
        with self._reporter.timing("communication"):
            return self._team.exchange(parcels, sums)


def _releasing(sources: list[Iterable[Piece]], held: list[Frozen], eager_bytes: int) -> Pieces:
    """Pieces are read this far ahead, because training sets rows aside until the last has been read."""
    ahead: deque[Piece] = deque()
    try:
        for piece in chain(*sources):
            ahead.append(piece)
            while sum(array.nbytes for each in ahead for array in each.arrays.values()) > eager_bytes:
                yield ahead.popleft()
    finally:
        for frozen in held:
            frozen.release()
    while ahead:
        yield ahead.popleft()
