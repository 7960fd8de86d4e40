"""What the learning rate is multiplied by at each step."""

import math
from typing import NamedTuple

import numpy as np

from starloom.spec.recipe import Recipe

#: Where a cycle starts and ends, as a share of its peak.
CYCLE_FLOOR = 0.1


class Rate(NamedTuple):
    """The multipliers of a step's learning rates."""

    #: Of a feed model's embedding rows.
    rows: float = 1.0
    #: Of the Keras model.
    dense: float = 1.0
    #: The same for each further step, where several are taken at once.
    later: tuple[float, ...] = ()


def multiplier(recipe: Recipe, done: int, total: int | None = None) -> float:
    """After `done` steps of `total`, which a stream does not have."""
    peak = recipe.batch_factor
    warmup = round(recipe.warmup if recipe.warmup >= 1 else recipe.warmup * (total or 0))
    if done < warmup:
        # Goyal et al., "Accurate, Large Minibatch SGD", rise from the small batch's rate.
        first = min(1.0, peak) if recipe.scaling else 1 / (warmup + 1)
        return first + (peak - first) * done / warmup
    if recipe.schedule == "constant":
        return peak
    if recipe.cycle_steps:
        # The triangular policy of Smith, "Cyclical Learning Rates for Training Neural Networks".
        phase = (done - warmup) / recipe.cycle_steps % 1
        return peak * float(np.interp(phase, (0, 0.5, 1), (CYCLE_FLOOR, 1, CYCLE_FLOOR)))
    assert total
    progress = (done - warmup) / (total - warmup)
    if recipe.schedule == "one_cycle":
        # Smith and Topin, "Super-Convergence": one triangle, and then down by orders of magnitude.
        return peak * float(np.interp(progress, (0, 0.45, 0.9, 1), (CYCLE_FLOOR, 1, CYCLE_FLOOR, 1e-3)))
    return peak * ((1 + math.cos(math.pi * progress)) / 2 if recipe.schedule == "cosine" else 1 - progress)
