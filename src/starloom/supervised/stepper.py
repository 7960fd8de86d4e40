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
from starloom.training.schedules import Rate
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
        self._training = spec.training
        trainable, self._recomputes = descent.trainable, spec.training.recompute
        self._pieces = _stretches(trainable) if self._recomputes else pieces_of(trainable)
        self._sizes = [_count(descent.statistics) + 1 + _TALLIES]
        self._sizes += [_count(trainable[piece.start : piece.stop]) for piece in self._pieces]
        self.sum = GradientSum(team, spec.communication, self._sizes, reporter)
        self._is_alone = team.size == 1 and not self._recomputes and spec.communication.compression != "topk"
        self._apply = compiled(self._update, tf.TensorSpec([]), *(tf.TensorSpec([n]) for n in self._sizes))
        self._staged = lru_cache(_SHAPES_KEPT)(self._compile_stages)
        self._whole = lru_cache(_SHAPES_KEPT)(self._compile_whole)

    @property
    def takes_several(self) -> bool:
        """Whether `step` may be given several batches at once."""
        training = self._training
        return self._is_alone and not (
            training.micro_batch_size or training.noise_every or training.range_test
        )

    def step(self, batch: Batch, step: int, scale: Rate, votes: Array) -> tuple[float, Array]:
        """Gives the mean loss, and `votes` summed over the workers."""
        descent, rate = self._descent, constant(self._descent.rate * scale.dense)
        is_probing = descent.noise.is_due(step)
        if self._is_alone and len(batch.parts) == 1 and not is_probing:
            [part], steps = batch.parts, 1 + len(scale.later)
            arguments = [
                rate,
                constant((batch.rows // steps,) * 2, tf.float32),
                descent.place(step, 0),
                *part,
            ]
            if scale.later:
                rates = (
                    np.resize([scale.dense, *scale.later], part[-1].shape[0] * steps // batch.rows)
                    * descent.rate
                )
                arguments[:1] = constant(steps), tf.constant(rates, tf.float32)
            return float(call_flat(self._whole(_shapes(part)), arguments)[0]) / steps, votes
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
        """With nothing to exchange, a step is one call. So are several, if there are rows for them."""
        update, size = (
            tf.function(self._descent.update, jit_compile=True, autograph=False),
            self._training.batch_size,
        )

        def step(rate: Tensor, rows: Tensor, place: Tensor, *part: Tensor) -> list[Tensor]:
            found = self._differentiate(rows, place, part)
            update(found.gradients, found.moves, rate)
            return [found.loss]

        def several(count: Tensor, rates: Tensor, rows: Tensor, place: Tensor, *part: Tensor) -> list[Tensor]:
            batches = [tf.reshape(tensor, [-1, size, *tensor.shape[1:]]) for tensor in part]

            def next_step(i: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
                here = place + tf.cast(tf.stack([i, 0]), tf.int64)
                [loss] = step(tf.gather(rates, i), rows, here, *(tf.gather(each, i) for each in batches))
                return i + 1, total + loss

            return [tf.while_loop(lambda i, _: i < count, next_step, (0, 0.0), parallel_iterations=1)[1]]

        if (steps := shapes[-1][0] // size) <= 1:
            return compiled(step, tf.TensorSpec([]), *self._signature(shapes), xla=self._xla)
        own = tf.TensorSpec([], tf.int32), tf.TensorSpec([steps])
        return compiled(several, *own, *self._signature(shapes), xla=self._xla)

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
