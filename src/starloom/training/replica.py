"""One worker's copy of a dense Keras model and its optimizer, compiled by XLA.

Horovod's ops cannot run inside XLA, and its Keras optimizer silently fails to average under
Keras 3. So the gradient and the update are compiled apart, and one flat array passes between
them, to be summed over the workers.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from starloom.errors import SpecError
from starloom.jit import Array

#: Takes the model's outputs and the targets, and gives the loss summed over the rows.
LossFunction = Callable[[Any, Mapping[str, Any]], Any]

_ALIGNMENT = 64


def tensor_buffer(shape: Sequence[int]) -> Array:
    """An uninitialised float32 array that TensorFlow can use without copying it."""
    size = 4 * math.prod(shape)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, np.float32, memory, -memory.ctypes.data % _ALIGNMENT)


def _tensors(arrays: Mapping[str, Array]) -> dict[str, Any]:
    return {
        name: tf.constant(array)
        if array.ctypes.data % _ALIGNMENT or not (array.size and array.flags.writeable)
        else tf.experimental.dlpack.from_dlpack(array.__dlpack__())
        for name, array in arrays.items()
    }


@lru_cache(maxsize=16)
def _constant(value: object, dtype: Any = None) -> Any:
    """Making even a scalar tensor takes tens of microseconds."""
    return tf.constant(value, dtype)


def _any_batch(arrays: Mapping[str, Array]) -> dict[str, Any]:
    return {name: tf.TensorSpec([None, *array.shape[1:]]) for name, array in arrays.items()}


def padded(arrays: Mapping[str, Array], rows: int) -> dict[str, Array]:
    """Filled up with repeats of their own rows. XLA compiles each new shape, which takes far longer."""
    return {
        name: array
        if len(array) == rows
        else array.take(np.arange(rows), axis=0, out=tensor_buffer((rows, *array.shape[1:])), mode="wrap")
        for name, array in arrays.items()
    }


def run_eagerly() -> None:
    """Run models line by line from now on, so that a debugger can see their values."""
    tf.config.run_functions_eagerly(True)


def _compile(function: Callable[..., Any], *signature: Any) -> Any:
    if tf.config.functions_run_eagerly():
        return function
    return tf.function(function, jit_compile=True, autograph=False).get_concrete_function(*signature)


class Replica:
    def __init__(self, model: Any) -> None:
        self.model = model
        self._predict: Any = None

    def predict(self, inputs: Mapping[str, Array]) -> Array:
        if self._predict is None:
            self._predict = _compile(lambda given: self.model(given, training=False)[0], _any_batch(inputs))
        tensors = _tensors(inputs)
        if tf.config.functions_run_eagerly():
            return np.asarray(self._predict(tensors))
        # An ordinary call checks each argument in Python, which is a tenth of a small request's time.
        arguments = *(tensors[name] for name in sorted(tensors)), *self._predict.captured_inputs
        return np.asarray(self._predict.inference_fn.call_flat(*arguments)[0])

    def state(self, prefix: str = "") -> dict[str, Array]:
        """Names start with "model/" or "optimizer/"."""
        return {name: np.array(v.numpy()) for name, v in self._variables().items() if name.startswith(prefix)}

    def load(self, state: Mapping[str, Array]) -> None:
        for name, variable in self._variables().items():
            if name not in state or state[name].shape != tuple(variable.shape):
                raise SpecError(
                    f'The model has a weight "{name}" of shape {tuple(variable.shape)}, '
                    "and the stored version does not. Its code must build the same layers."
                )
            variable.assign(state[name])

    def _variables(self) -> dict[str, Any]:
        return _named("model", self.model.weights)


class TrainingReplica(Replica):
    def __init__(
        self, model: Any, optimizer: Any, loss: LossFunction, learned_inputs: Sequence[str], seed: int
    ) -> None:
        """The model's first output is what `loss` judges. `learned_inputs` get gradients too."""
        super().__init__(model)
        self._optimizer, self._loss, self._learned_inputs, self._seed = optimizer, loss, learned_inputs, seed
        self._rate = float(optimizer.learning_rate.numpy())
        optimizer.build(model.trainable_variables)
        # Such as batch norm's moving averages, which each worker moves toward its own rows.
        self._statistics = [w for w in model.non_trainable_weights if "float" in w.dtype]
        weights = set(map(id, model.weights))
        self._random_states = [v for v in model.variables if id(v) not in weights]
        self._sizes = [math.prod(v.shape) for v in [*model.trainable_variables, *self._statistics]]
        self._gradients: Any = None
        self._apply = _compile(self._update, tf.TensorSpec([sum(self._sizes) + 1]), tf.TensorSpec([]))

    @property
    def predicts_as_it_trains(self) -> bool:
        """False with dropout or batch norm."""
        return not (self._random_states or self._statistics)

    def gradients(
        self,
        inputs: Mapping[str, Array],
        targets: Mapping[str, Array],
        rows: tuple[int, int],
        step: int,
        rank: int,
    ) -> tuple[dict[str, Array], Array, Array]:
        """The gradients of the learned inputs, this worker's share of the flat update, and the outputs.

        `rows` are those that count here, and in the global batch. The update's last entry is the mean loss.
        """
        arguments = (
            _constant(rows, tf.float32),
            _constant((step, rank) if self._random_states else (0, 0), tf.int64),
        )
        if self._gradients is None:
            self._gradients = _compile(
                self._differentiate, _any_batch(inputs), _any_batch(targets), *arguments
            )
        of_inputs, update, outputs = self._gradients(_tensors(inputs), _tensors(targets), *arguments)
        return {name: np.asarray(t) for name, t in of_inputs.items()}, np.asarray(update), np.asarray(outputs)

    def no_update(self) -> Array:
        """The share of a worker that has no rows in this batch."""
        return np.zeros(sum(self._sizes) + 1, np.float32)

    def apply(self, update: Array, rate_scale: float) -> None:
        """Take the sum of every worker's update."""
        self._apply(_tensors({"": update})[""], _constant(self._rate * rate_scale))

    def _differentiate(self, inputs: dict[str, Any], targets: dict[str, Any], rows: Any, place: Any) -> Any:
        # Randomness is a function of seed, step and rank, so a checkpoint need not store it.
        for number, state in enumerate(self._random_states):
            key = place + tf.constant([0, number << 16], tf.int64)
            drawn = tf.random.stateless_uniform(
                state.shape, key + tf.constant([self._seed << 32, 0], tf.int64), 0, 2**30, tf.int32
            )
            state.assign(tf.cast(drawn, state.dtype))
        before = [tf.identity(v.value) for v in self._statistics]
        learned = {name: inputs[name] for name in self._learned_inputs}
        with tf.GradientTape() as tape:
            tape.watch(learned)
            outputs = self.model(inputs, training=True)[0]
            share, total_rows = rows[0] / rows[1], rows[1]
            loss = self._loss(outputs, targets) / total_rows + share * sum(
                map(tf.reduce_sum, self.model.losses)
            )
        of_inputs, of_weights = tape.gradient(
            loss,
            [learned, [v.value for v in self.model.trainable_variables]],
            unconnected_gradients=tf.UnconnectedGradients.ZERO,
        )
        moves = []
        for variable, old in zip(self._statistics, before, strict=True):
            moves.append((variable.value - old) * share)
            variable.assign(old)
        return of_inputs, tf.concat([tf.reshape(t, [-1]) for t in [*of_weights, *moves, loss]], 0), outputs

    def _update(self, update: Any, rate: Any) -> None:
        trainable = self.model.trainable_variables
        pieces = [
            tf.reshape(piece, variable.shape)
            for piece, variable in zip(
                tf.split(update, [*self._sizes, 1]), [*trainable, *self._statistics], strict=False
            )
        ]
        self._optimizer.learning_rate.assign(rate)
        self._optimizer.apply(pieces[: len(trainable)], trainable)
        for variable, move in zip(self._statistics, pieces[len(trainable) :], strict=True):
            variable.assign_add(move)

    def _variables(self) -> dict[str, Any]:
        return super()._variables() | _named("optimizer", self._optimizer.variables)


def _named(prefix: str, variables: Sequence[Any]) -> dict[str, Any]:
    """Keras lets two variables share a path, so repeats are numbered."""
    seen: Counter[str] = Counter()
    named = {}
    for variable in variables:
        named[f"{prefix}/{variable.path}:{seen[variable.path]}"] = variable
        seen[variable.path] += 1
    return named
