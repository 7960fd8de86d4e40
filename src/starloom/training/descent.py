"""A Keras model and its optimizer as two functions to be traced: the gradient, and the update.

Horovod's ops cannot run inside XLA, and its Keras optimizer silently fails to average under Keras 3.
So the two are kept apart, and what passes between them is summed over the workers. The first changes
no variable, so any part of it can be run again.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.src.random.seed_generator import global_seed_generator

from starloom.errors import SpecError
from starloom.jit import Array
from starloom.spec.gate import Metrics
from starloom.spec.recipe import Recipe
from starloom.training.noise import NoiseScale
from starloom.training.tensors import Tensor

#: Takes the model's outputs and the targets, and gives the loss summed over the rows.
LossFunction = Callable[[Any, Any], Tensor]

_NOISE = "optimizer/noise"


class Pass(NamedTuple):
    """One worker's share of a step. The loss, gradients and moves add up to those of the global batch."""

    loss: Tensor
    gradients: list[Tensor]
    #: How far it would move such as batch norm's averages.
    moves: list[Tensor]
    of_inputs: dict[str, Tensor]
    outputs: Any
    #: As they were read.
    weights: list[Tensor]


def start_afresh(seed: int, precision: str) -> None:
    """Call before building a model, so that it has the same names and first weights on every worker."""
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(seed)
    keras.config.set_dtype_policy(precision)


def named(prefix: str, variables: Sequence[Any]) -> dict[str, Any]:
    """Keras lets two variables share a path, so repeats are numbered."""
    seen: Counter[str] = Counter()
    found = {}
    for variable in variables:
        found[f"{prefix}/{variable.path}:{seen[variable.path]}"] = variable
        seen[variable.path] += 1
    return found


def values_of(variables: Mapping[str, Any]) -> dict[str, Array]:
    return {name: np.array(variable.numpy()) for name, variable in variables.items()}


def assign(variables: Mapping[str, Any], state: Mapping[str, Array]) -> None:
    for name, variable in variables.items():
        if name not in state or state[name].shape != tuple(variable.shape):
            raise SpecError(
                f'The model has a weight "{name}" of shape {tuple(variable.shape)}, '
                "and the stored version does not. Its code must build the same layers."
            )
        variable.assign(state[name])


def random_states_of(model: Any) -> list[Any]:
    """Those of its layers, and last that which `keras.random` draws from when it is given no seed."""
    weights = set(map(id, model.weights))
    return [*(v for v in model.variables if id(v) not in weights), global_seed_generator().state]


def statistics_of(model: Any, inputs: Any) -> list[Any]:
    """The weights that a forward pass changes. Frozen layers' are not among them."""
    changed: list[Any] = []

    def forward(given: Any) -> None:
        with keras.StatelessScope() as scope:
            model(given, training=True)
        changed[:] = [w for w in model.non_trainable_weights if scope.get_current_value(w) is not None]

    if model.non_trainable_weights:
        tf.function(forward).get_concrete_function(inputs)
    return changed


class Descent:
    def __init__(self, model: Any, inputs: Any, optimizer: Any, loss: LossFunction, recipe: Recipe) -> None:
        """`inputs` are `TensorSpec`s that the model can be called on."""
        self.model, self._loss, self._recipe = model, loss, recipe
        self._random_states = random_states_of(model)
        self.trainable, self.statistics = model.trainable_variables, statistics_of(model, inputs)
        self.rate = float(optimizer.learning_rate.numpy())
        self.noise = NoiseScale(recipe.noise_every)
        self.may_skip = recipe.precision == "mixed_float16"
        self._optimizer = (
            keras.optimizers.LossScaleOptimizer(optimizer, name="scaled") if self.may_skip else optimizer
        )
        self._optimizer.build(self.trainable)
        self._skipped = keras.Variable(0, dtype="int32", trainable=False, name="skipped")

    @property
    def predicts_as_it_trains(self) -> bool:
        return not (self._random_states[:-1] or self._recipe.smoothout or self.statistics)

    def place(self, step: int, part: int) -> Tensor:
        """Randomness is a function of the seed, the step and the part of its batch, so none is stored."""
        return tf.constant((step, part), tf.int64)

    def differentiate(
        self, inputs: Any, targets: Any, rows: Tensor, place: Tensor, learned: Sequence[str] = ()
    ) -> Pass:
        """`rows` are those that count here, and in the global batch. `learned` inputs get gradients too."""
        weights = [tf.convert_to_tensor(variable.value) for variable in self.trainable]
        if reach := self._recipe.smoothout:
            # Wen et al., "SmoothOut: Smoothing Out Sharp Minima". All workers draw the same noise.
            weights = [
                w + tf.random.stateless_uniform(w.shape, self._key(place * [1, 0], -1 - i), -reach, reach)
                for i, w in enumerate(weights)
            ]
        seeds = [
            tf.cast(tf.random.stateless_uniform(s.shape, self._key(place, i), 0, 2**30, tf.int32), s.dtype)
            for i, s in enumerate(self._random_states)
        ]
        state = zip([*self.trainable, *self._random_states], [*weights, *seeds], strict=True)
        share, watched = rows[0] / rows[1], ({name: inputs[name] for name in learned}, weights)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(watched)
            with keras.StatelessScope(list(state), collect_losses=True) as scope:
                outputs = self.model(inputs, training=True)
                penalty = sum(tf.reduce_sum(tf.cast(each, tf.float32)) for each in self.model.losses)
                loss = self._loss(outputs, targets) / rows[1] + share * penalty
        of_inputs, gradients = tf.nest.map_structure(
            lambda gradient: self._unscaled(tf.convert_to_tensor(gradient)),
            tape.gradient(loss, watched, self._scale(), tf.UnconnectedGradients.ZERO),
        )
        moves = [tf.cast(scope.get_current_value(v) - v.value, tf.float32) * share for v in self.statistics]
        return Pass(loss, gradients, moves, of_inputs, outputs, weights)

    def update(self, gradients: Sequence[Tensor], moves: Sequence[Tensor], rate: Tensor) -> None:
        """Take the sums over all workers. So where one of them overflowed, all skip the step."""
        if self.may_skip:
            is_finite = self._optimizer.check_finite(gradients)
            self._skipped.assign_add(tf.cast(~is_finite, tf.int32))
            gradients = [self._optimizer.scale_loss(gradient) for gradient in gradients]
            moves = [tf.where(is_finite, move, 0.0) for move in moves]
        self._optimizer.learning_rate.assign(rate)
        self._optimizer.apply(gradients, self.trainable)
        for variable, move in zip(self.statistics, moves, strict=True):
            variable.assign_add(
                tf.cast(move if "float" in variable.dtype else tf.round(move), variable.dtype)
            )

    def metrics(self) -> Metrics:
        skipped: Metrics = {"skipped_steps": float(self._skipped.numpy())} if self.may_skip else {}
        return self.noise.metrics() | skipped

    def optimizer_state(self) -> dict[str, Array]:
        noise = {_NOISE: self.noise.sums.copy()} if self._recipe.noise_every else {}
        return values_of(self._optimizer_variables()) | noise

    def load_optimizer(self, state: Mapping[str, Array]) -> None:
        assign(self._optimizer_variables(), state)
        self.noise.sums[:] = state.get(_NOISE, 0.0)

    def _optimizer_variables(self) -> dict[str, Any]:
        return named("optimizer", [*self._optimizer.variables, *[self._skipped] * self.may_skip])

    def _key(self, place: Tensor, number: int) -> Tensor:
        return place + tf.constant([self._recipe.seed << 32, number << 40], tf.int64)

    def _scale(self) -> Tensor | None:
        return self._optimizer.scale_loss(1.0) if self.may_skip else None

    def _unscaled(self, gradient: Tensor) -> Tensor:
        return gradient / self._scale() if self.may_skip else gradient
