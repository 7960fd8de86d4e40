"""Smith's range test: raise the learning rate at every step, and see where the loss is lowest."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np

from starloom.errors import DivergedError
from starloom.spec.recipe import Recipe
from starloom.spec.work import Result
from starloom.storage.checkpoints import Checkpoint
from starloom.training.loop import Learner
from starloom.training.reporter import Reporter
from starloom.training.schedules import Rate

#: Of the spec's learning rate.
_MULTIPLIERS = np.geomspace(1e-3, 1e4, 210)
_SMOOTHING = 0.9
#: The loss lags behind the rate, so a rate is too large well before the loss shows it.
_MARGIN = 10


def range_test(learner: Learner, recipe: Recipe, parent: Checkpoint | None, reporter: Reporter) -> Result:
    learner.begin(parent)
    reporter.begin("range test", len(_MULTIPLIERS))
    before = parent.manifest.position.step if parent else 0
    rates, losses, running, samples = learner.rate * _MULTIPLIERS, list[float](), 0.0, 0
    with suppress(DivergedError):
        for done, (factor, (rows, batch)) in enumerate(zip(_MULTIPLIERS, _batches(learner), strict=False), 1):
            loss, _ = learner.step(batch, before + done, Rate(dense=float(factor)), np.zeros(3))
            running, samples = _SMOOTHING * running + (1 - _SMOOTHING) * loss, samples + rows
            losses.append(running / (1 - _SMOOTHING**done))
            reporter.advance(done, losses[-1])
            if done % 10 == 0:
                reporter.say(f"At a learning rate of {rates[done - 1]:.3g}, the loss is {losses[-1]:.5f}.")
            if done > 10 and losses[-1] > losses[9] + abs(losses[9]):
                break
    if len(losses) <= 10 or (lowest := 9 + int(np.argmin(losses[9:]))) == 9:
        raise DivergedError(f"The loss fell at no learning rate from {rates[0]:.3g} up. Try a lower one.")
    suggested = float(rates[lowest]) / _MARGIN / recipe.batch_factor
    reporter.say(f"The loss was lowest at {rates[lowest]:.3g}. Try {suggested:.2g} in the spec.")
    return Result(samples=samples, metrics={"suggested_rate": suggested, "lowest_loss": losses[lowest]})


def _batches(learner: Learner) -> Iterator[tuple[int, Any]]:
    for epoch in count():
        yield from learner.batches(epoch, 0)
