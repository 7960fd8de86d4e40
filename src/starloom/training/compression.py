"""Sending less of a gradient: as 16-bit numbers, or only its largest entries."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from starloom.jit import Array, kernel
from starloom.training.communicator import Communicator
from starloom.training.tensors import Tensor, as_tensor, tensor_buffer, unflatten

DEFAULT_DENSITY = 0.01

#: How many entries a threshold for top-k is guessed from.
_SAMPLE = 2**14

_xla = tf.function(jit_compile=True, autograph=False)


def sum_as_halves(
    team: Communicator, pieces: list[Tensor], add_up: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """Each piece is scaled so that its sum just fits. Unscaled, small gradients would round to zero."""
    bounds = team.sum(np.asarray(_peaks(pieces), float))
    scales = as_tensor(np.exp2(14 - np.frexp(bounds)[1].clip(-100, 128)).astype(np.float32))
    return list(_widened(add_up(_narrowed(pieces, scales)), pieces, scales))


@_xla  # type: ignore[untyped-decorator]
def _peaks(pieces: list[Tensor]) -> Tensor:
    return tf.stack([tf.reduce_max(tf.abs(piece)) for piece in pieces])


@_xla  # type: ignore[untyped-decorator]
def _narrowed(pieces: list[Tensor], scales: Tensor) -> Tensor:
    return tf.concat([tf.cast(piece * scales[i], tf.float16) for i, piece in enumerate(pieces)], 0)


@_xla  # type: ignore[untyped-decorator]
def _widened(flat: Tensor, like: list[Tensor], scales: Tensor) -> list[Tensor]:
    return [tf.cast(piece, tf.float32) / scales[i] for i, piece in enumerate(unflatten(flat, like))]


class TopK:
    """Global top-k with error feedback, after Shi et al., "A Distributed Synchronous SGD Algorithm with
    Global Top-k Sparsification for Low Bandwidth Networks".

    Each worker sends its k largest entries to their owners, who add them up and offer everyone their
    largest sums. The k largest of those are applied. So a worker's traffic does not grow with the team.
    All that is not applied stays in some worker's residual, and is added to a later gradient.
    """

    def __init__(self, team: Communicator, sizes: Sequence[int], density: float) -> None:
        self._team, self._density = team, density
        self.residuals = [np.zeros(size, np.float32) for size in sizes]

    def sum(self, number: int, gradient: Tensor) -> Tensor:
        team, residual = self._team, self.residuals[number]
        k = math.ceil(self._density * len(residual))
        residual += np.asarray(gradient)
        places, values = _take_largest(residual, k)
        owners = places % team.size
        places, values = self._exchange(
            [(places[owners == r], values[owners == r]) for r in range(team.size)]
        )
        places, repeats = np.unique(places, return_inverse=True)
        values = np.bincount(repeats, values).astype(np.float32)
        offered = self._keep_largest(residual, places, values, math.ceil(2 * k / team.size))
        places, values = self._keep_largest(residual, *self._exchange([offered] * team.size), k)
        total = tensor_buffer(residual.shape)
        total.fill(0)
        total[places] = values
        return as_tensor(total)

    def _exchange(self, parcels: list[tuple[Array, Array]]) -> tuple[Array, Array]:
        places, values = zip(*self._team.exchange(parcels)[0], strict=True)
        return np.concatenate(places), np.concatenate(values)

    def _keep_largest(self, residual: Array, places: Array, values: Array, count: int) -> tuple[Array, Array]:
        """The others go to their owners' residuals."""
        kept = _largest(values, count)
        left = ~kept & (places % self._team.size == self._team.rank)
        residual[places[left]] += values[left]
        return places[kept], values[kept]


def _largest(values: Array, count: int) -> Array:
    """A mask. Of equals it takes the first, on any processor. NaN is the largest, so it cannot hide."""
    if len(values) <= count:
        return np.ones(len(values), bool)
    sizes = np.abs(values).view(np.int32)  # which are in the same order
    least = np.partition(sizes, -count)[-count]
    chosen: Array = sizes > least
    chosen[np.flatnonzero(sizes == least)[: count - np.count_nonzero(chosen)]] = True
    return chosen


def _take_largest(residual: Array, k: int) -> tuple[Array, Array]:
    """Sorting a sample gives a threshold that about 1.5 k entries pass, so only those are sorted."""
    sample = np.sort(np.abs(residual[:: len(residual) // _SAMPLE | 1]))
    place = len(sample) - 8 - math.ceil(1.5 * k * len(sample) / len(residual))
    places = _above(residual, sample[place] if place > 0 else np.float32(0))
    if len(places) < k:
        places = _above(residual, np.float32(0))
    places = places[_largest(residual[places], k)]
    values = residual[places]
    residual[places] = 0
    return places, values


@kernel
def _above(values: Array, threshold: np.float32) -> Array:
    places, count = np.empty(len(values) + 1, np.uint32), 0
    for i in range(len(values)):
        places[count] = i
        count += not abs(values[i]) <= threshold
    return places[:count]
