"""The gradient noise scale, from McCandlish et al., "An Empirical Model of Large-Batch Training".

It is tr(S) / |G|^2, where G is the true gradient and S the covariance of one row's. A batch of B rows
has a gradient g with E|g|^2 = |G|^2 + tr(S) / B. With every other row's loss negated, the same batch
gives a d with E|d|^2 = tr(S) / B. That takes one more pass, of the same shape, on any number of workers.
"""

import math

import numpy as np

from starloom.jit import Array
from starloom.spec.gate import Metrics

#: One measurement is very noisy. Each weighs this much less than the next.
_DECAY = 0.97


def signs(rows: int) -> Array:
    return np.resize(np.array([1, -1], np.float32), rows)


class NoiseScale:
    def __init__(self, every: int | None) -> None:
        self._every = every
        #: Of tr(S) and of |G|^2.
        self.sums = np.zeros(2)

    def is_due(self, step: int) -> bool:
        return self._every is not None and step % self._every == 0

    def observe(self, rows: int, squared_difference: float, squared_gradient: float) -> None:
        """Each worker's d is independent of the others', so their squares may be added."""
        if math.isfinite(squared_difference + squared_gradient):
            seen = rows * squared_difference, squared_gradient - squared_difference
            self.sums = _DECAY * self.sums + seen

    def metrics(self) -> Metrics:
        """At the noise scale, training takes twice the fewest steps and twice the fewest rows."""
        if self._every is None:
            return {}
        noise, signal = map(float, self.sums)
        if signal <= 0:  # the noise hides it
            return {"noise_scale": None, "largest_useful_batch": None}
        scale = noise / signal
        return {"noise_scale": scale, "largest_useful_batch": 2.0 ** math.floor(math.log2(max(1, scale)))}
