"""One worker's copy of a feed model's dense part, compiled by XLA. Its whole update is one flat array."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from starloom.jit import Array
from starloom.training.descent import Descent, assign, named, values_of
from starloom.training.tensors import (
    Tensor,
    as_tensor,
    call_flat,
    compiled,
    constant,
    flatten,
    tensor_buffer,
    unflatten,
)


def _tensors(arrays: Mapping[str, Array]) -> dict[str, Tensor]:
    return {name: as_tensor(array) for name, array in arrays.items()}


def any_batch(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tf.TensorSpec([None, *array.shape[1:]]) for name, array in arrays.items()}


def padded(arrays: Mapping[str, Array], rows: int) -> dict[str, Array]:
    """Filled up with repeats of their own rows. XLA compiles each new shape, which takes far longer."""
    return {
        name: array
        if len(array) == rows
        else array.take(np.arange(rows), axis=0, out=tensor_buffer((rows, *array.shape[1:])), mode="wrap")
        for name, array in arrays.items()
    }


class Replica:
    def __init__(self, model: Any) -> None:
        """The model's first output is the logits."""
        self.model = model
        self._predict: Any = None

    def predict(self, inputs: Mapping[str, Array]) -> Array:
        if self._predict is None:
            self._predict = compiled(lambda given: self.model(given, training=False)[0], any_batch(inputs))
        tensors = _tensors(inputs)
        if tf.config.functions_run_eagerly():
            return np.asarray(self._predict(tensors))
        return np.asarray(call_flat(self._predict, [tensors[name] for name in sorted(tensors)])[0])

    def weights(self) -> dict[str, Array]:
        return values_of(named("model", self.model.weights))

    def load(self, state: Mapping[str, Array]) -> None:
        assign(named("model", self.model.weights), state)


class TrainingReplica(Replica):
    def __init__(self, descent: Descent, learned_inputs: Sequence[str]) -> None:
        """`learned_inputs` get gradients too."""
        super().__init__(descent.model)
        self.descent, self._learned_inputs = descent, learned_inputs
        self._updated = [*descent.trainable, *descent.statistics]
        self._size = sum(math.prod(variable.shape) for variable in self._updated) + 1
        self._gradient_size = sum(math.prod(variable.shape) for variable in descent.trainable)
        self._gradients: Any = None
        self._apply = compiled(self._update, tf.TensorSpec([self._size]), tf.TensorSpec([]))

    def load(self, state: Mapping[str, Array]) -> None:
        super().load(state)
        self.descent.load_optimizer(state)

    def gradients(
        self,
        inputs: Mapping[str, Array],
        targets: Mapping[str, Array],
        rows: tuple[int, int],
        step: int,
        rank: int,
    ) -> tuple[dict[str, Array], Array, Array]:
        """The gradients of the learned inputs, this worker's share of the flat update, and the logits.

        `rows` are those that count here, and in the global batch. The update's last entry is the mean loss.
        """
        arguments = constant(rows, tf.float32), self.descent.place(step, rank)
        if self._gradients is None:
            self._gradients = compiled(self._differentiate, any_batch(inputs), any_batch(targets), *arguments)
        of_inputs, update, logits = self._gradients(_tensors(inputs), _tensors(targets), *arguments)
        return {name: np.asarray(t) for name, t in of_inputs.items()}, np.asarray(update), np.asarray(logits)

    def squared_norm(self, update: Array) -> float:
        """Of the gradient in an update."""
        return float(np.square(update[: self._gradient_size], dtype=float).sum())

    def no_update(self) -> Array:
        """The share of a worker that has no rows in this batch."""
        return np.zeros(self._size, np.float32)

    def apply(self, update: Array, rate_scale: float) -> None:
        """Take the sum of every worker's update."""
        self._apply(as_tensor(update), constant(self.descent.rate * rate_scale))

    def _differentiate(self, *arguments: Any) -> Any:
        inputs, targets, rows, place = arguments
        found = self.descent.differentiate(inputs, targets, rows, place, self._learned_inputs)
        gradients = found.gradients
        if self.descent.may_skip:
            # An overflow in a row's gradient alone must make all workers skip the step too.
            are_finite = [tf.reduce_all(tf.math.is_finite(each)) for each in found.of_inputs.values()]
            gradients = [tf.where(tf.reduce_all([True, *are_finite]), gradients[0], math.nan), *gradients[1:]]
        return found.of_inputs, flatten([*gradients, *found.moves, found.loss]), found.outputs[0]

    def _update(self, update: Tensor, rate: Tensor) -> None:
        pieces, count = unflatten(update, self._updated), len(self.descent.trainable)
        self.descent.update(pieces[:count], pieces[count:], rate)
