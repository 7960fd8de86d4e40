"""Arranging workers in a grid, along whose axes an allreduce can go in turn."""

import math
from dataclasses import dataclass

import numpy as np

from starloom.spec.supervised import Algorithm

#: The ranks along one line of the grid.
Group = tuple[int, ...]

_AXES: dict[Algorithm, int] = {"direct": 1, "ring": 1, "hierarchical": 2, "torus2d": 2, "torus3d": 3}


@dataclass(frozen=True)
class Grid:
    size: int
    #: How many workers each pod has. Their links are the fastest, so they make the first axis.
    local_size: int

    def shape(self, algorithm: Algorithm) -> tuple[int, ...]:
        """With fewer axes than the algorithm's, if the workers do not divide into so many."""
        inner = self.local_size if 1 < self.local_size < self.size and _AXES[algorithm] > 1 else 1
        lengths = inner, *_evenly(self.size // inner, _AXES[algorithm] - (inner > 1))
        return tuple(length for length in lengths if length > 1)

    def lines(self, algorithm: Algorithm) -> list[list[Group]]:
        """The groups along each axis."""
        shape = self.shape(algorithm)
        ranks = np.arange(self.size).reshape(shape, order="F")
        return [
            sorted(map(tuple, np.moveaxis(ranks, axis, -1).reshape(-1, length).tolist()))
            for axis, length in enumerate(shape)
        ]

    def distinct(self) -> list[Algorithm]:
        """The algorithms that get all their axes."""
        return [algorithm for algorithm, axes in _AXES.items() if len(self.shape(algorithm)) == axes]


def _evenly(number: int, count: int) -> list[int]:
    """Factors that are as equal as can be."""
    if count == 1:
        return [number]
    options = (
        [first, *_evenly(number // first, count - 1)]
        for first in range(1, math.isqrt(number) + 1)
        if number % first == 0
    )
    return sorted(min(options, key=sum))
