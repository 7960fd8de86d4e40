"""One training step of a supervised model: passes over its parts, the sum over the workers, the update."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import tensorflow as tf

from starloom.jit import Array
from starloom.spec.supervised import SupervisedSpec
from starloom.supervised.batches import Batch
from starloom.supervised.stages import Stages, Traced
from starloom.training import noise
from starloom.training.communicator import Communicator
from starloom.training.descent import Descent, Pass
from starloom.training.fusion import GradientSum, pieces_of
from starloom.training.reporter import Reporter
from starloom.training.tensors import Tensor, call_flat, compiled, constant, flatten, unflatten

#: Three votes, and a measurement of noise. They are summed with the loss.
_TALLIES = 4
#: Each shape of batch is compiled for.
_SHAPES_KEPT = 32

_Shapes = tuple[tuple[int, ...], ...]


class Stepper:
    def __init__(
        self,
        descent: Descent,
        example: Any,
        spec: SupervisedSpec,
        team: Communicator,
        reporter: Reporter,
        *,
        xla: bool,
    ) -> None:
        """`example` is `(inputs, labels, weights)`, in the structure and types that batches have."""
        self._descent, self._example, self._team, self._xla = descent, example, team, xla
        trainable, self._recomputes = descent.trainable, spec.training.recompute
        self._pieces = _stretches(trainable) if self._recomputes else pieces_of(trainable)
        self._sizes = [_count(descent.statistics) + 1 + _TALLIES]
        self._sizes += [_count(trainable[piece.start : piece.stop]) for piece in self._pieces]
        self.sum = GradientSum(team, spec.communication, self._sizes, reporter)
        self._is_alone = team.size == 1 and not self._recomputes and spec.communication.compression != "topk"
        self._apply = compiled(self._update, tf.TensorSpec([]), *(tf.TensorSpec([n]) for n in self._sizes))
        self._staged = lru_cache(_SHAPES_KEPT)(self._compile_stages)
        self._whole = lru_cache(_SHAPES_KEPT)(self._compile_whole)

    def step(self, batch: Batch, step: int, rate_scale: float, votes: Array) -> tuple[float, Array]:
        """Gives the mean loss, and `votes` summed over the workers."""
        descent, rate = self._descent, constant(self._descent.rate * rate_scale)
        is_probing = descent.noise.is_due(step)
        if self._is_alone and len(batch.parts) == 1 and not is_probing:
            [part] = batch.parts
            arguments = [rate, constant((batch.rows,) * 2, tf.float32), descent.place(step, 0), *part]
            return float(call_flat(self._whole(_shapes(part)), arguments)[0]), votes
        difference = _squared_norm(list(self._shares(batch, step, None))[1:]) if is_probing else 0.0
        for share in self._shares(batch, step, (*votes.tolist(), difference)):
            self.sum.add(share)
        totals = self.sum.finish()
        call_flat(self._apply, [rate, *totals])
        loss, *tallies, difference = np.asarray(totals[0])[-1 - _TALLIES :].tolist()
        if is_probing:
            descent.noise.observe(batch.rows, difference, _squared_norm(totals[1:]))
        return loss, np.array(tallies)

    def _shares(self, batch: Batch, step: int, tallies: tuple[float, ...] | None) -> Iterator[Tensor]:
        """This worker's share of each piece, as it gets ready. Without tallies, for measuring noise."""
        if not batch.parts:
            yield tf.pad(constant(tallies or (0.0,) * _TALLIES), [[self._sizes[0] - _TALLIES, 0]])
            yield from (tf.zeros(size) for size in self._sizes[1:])
            return
        sums: list[Tensor] = []
        signs = noise.signs(0 if tallies else sum(len(part[-1]) for part in batch.parts))
        for number, (*data, weights) in enumerate(batch.parts):
            rows = len(weights)
            if not tallies:
                weights, signs, rows = weights * signs[:rows], signs[rows:], 0
            arguments = [
                constant(tallies if tallies and not number else (0.0,) * _TALLIES),
                constant((rows, batch.rows), tf.float32),
                self._descent.place(step, self._team.rank + number * self._team.size),
                *data,
                weights,
            ]
            shares = self._staged(_shapes([*data, weights]))(arguments)
            shares = map(tf.add, sums, shares) if sums else shares
            if number == len(batch.parts) - 1:
                yield from shares
            else:
                sums = list(shares)

    def _differentiate(self, rows: Tensor, place: Tensor, part: Sequence[Tensor]) -> Pass:
        inputs, *targets = tf.nest.pack_sequence_as(self._example, part)
        return self._descent.differentiate(inputs, targets, rows, place)

    def _signature(self, shapes: _Shapes) -> list[Any]:
        types = (tf.constant(array).dtype for array in tf.nest.flatten(self._example))
        return [tf.TensorSpec([2]), tf.TensorSpec([2], tf.int64), *map(tf.TensorSpec, shapes, types)]

    def _compile_stages(self, shapes: _Shapes) -> Callable[[Sequence[Tensor]], Iterator[Tensor]]:
        def trace(tallies: Tensor, rows: Tensor, place: Tensor, *part: Tensor) -> Traced:
            found = self._differentiate(rows, place, part)
            results = [flatten(found.gradients[piece.start : piece.stop]) for piece in self._pieces]
            stretches = [found.weights[piece.start : piece.stop] for piece in reversed(self._pieces)]
            first = flatten([*found.moves, found.loss, tallies])
            return Traced([first, *results], found.loss, stretches if self._recomputes else None)

        if tf.config.functions_run_eagerly():
            return lambda arguments: iter(trace(*arguments).results)
        return Stages(trace, [tf.TensorSpec([_TALLIES]), *self._signature(shapes)], xla=self._xla).run

    def _compile_whole(self, shapes: _Shapes) -> Any:
        """With nothing to exchange, a step is one call."""
        update = tf.function(self._descent.update, jit_compile=True, autograph=False)

        def step(rate: Tensor, rows: Tensor, place: Tensor, *part: Tensor) -> list[Tensor]:
            found = self._differentiate(rows, place, part)
            update(found.gradients, found.moves, rate)
            return [found.loss]

        return compiled(step, tf.TensorSpec([]), *self._signature(shapes), xla=self._xla)

    def _update(self, rate: Tensor, first: Tensor, *totals: Tensor) -> None:
        trainable, gradients = self._descent.trainable, list[Tensor]()
        for piece, total in zip(self._pieces, totals, strict=True):
            gradients[:0] = unflatten(total, trainable[piece.start : piece.stop])
        self._descent.update(gradients, unflatten(first, self._descent.statistics), rate)


def _stretches(variables: Sequence[Any]) -> list[range]:
    """The variables of about the square root of the layers at a time, from the last."""
    layers = [variable.path.rpartition("/")[0] for variable in variables]
    starts = [number for number, layer in enumerate(layers) if not number or layer != layers[number - 1]]
    cuts = [*starts[:: math.isqrt(len(starts))], len(variables)]
    return [range(*span) for span in pairwise(cuts)][::-1]


def _count(variables: Sequence[Any]) -> int:
    return sum(math.prod(variable.shape) for variable in variables)


def _shapes(tensors: Sequence[Tensor]) -> _Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


def _squared_norm(pieces: Sequence[Tensor]) -> float:
    return float(tf.linalg.global_norm(pieces)) ** 2
