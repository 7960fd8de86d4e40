"""The optimizers of a Keras model, and those for large batches that Keras lacks.

Weight decay leaves biases and the scales of norms alone: all that has fewer than two axes.
"""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from starloom.spec.recipe import Recipe

DEFAULT_RATES = {"sgd": 0.01, "adagrad": 0.01, "adam": 0.001, "lars": 2.0, "lamb": 0.005}


def _is_matrix(variable: Any) -> bool:
    return len(variable.shape) > 1


def _norm(tensor: Any) -> Any:
    return ops.sqrt(ops.sum(ops.square(tensor)))


def _ratio(above: Any, below: Any) -> Any:
    return ops.where((above > 0) & (below > 0), above / below, 1.0)


@keras.saving.register_keras_serializable("starloom")
class Lars(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Algorithm 1 of You et al., "Large Batch Training of Convolutional Networks"."""

    def __init__(
        self,
        learning_rate: Any = 2.0,
        momentum: float = 0.9,
        trust: float = 0.001,
        penalty: float = 0.0,
        **options: Any,
    ) -> None:
        """`penalty` is the paper's weight decay."""
        super().__init__(learning_rate, **options)
        self.momentum, self.trust, self.penalty = momentum, trust, penalty

    def build(self, variables: Sequence[Any]) -> None:
        super().build(variables)
        self.velocities = self.add_optimizer_variables(variables, "velocity")

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        gradient, penalty = ops.convert_to_tensor(gradient, sparse=False), self.penalty * _is_matrix(variable)
        size, velocity = _norm(variable), self.velocities[self._get_variable_index(variable)]
        local_rate = self.trust * _ratio(size, _norm(gradient) + penalty * size)
        self.assign(
            velocity, self.momentum * velocity + learning_rate * local_rate * (gradient + penalty * variable)
        )
        self.assign_sub(variable, velocity)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "momentum": self.momentum,
            "trust": self.trust,
            "penalty": self.penalty,
        }


@keras.saving.register_keras_serializable("starloom")
class Lamb(keras.optimizers.Lamb):  # type: ignore[misc]
    """Algorithm 2 of You et al., "Large Batch Optimization for Deep Learning".

    Keras's own decays weights outside the trust ratio, and holds a bias that starts at zero near there.
    """

    def __init__(self, learning_rate: Any = 0.005, penalty: float = 0.0, **options: Any) -> None:
        """`penalty` is the paper's weight decay."""
        super().__init__(learning_rate, **options)
        self.penalty = penalty

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        gradient, index = ops.convert_to_tensor(gradient, sparse=False), self._get_variable_index(variable)
        mean, square = self._momentums[index], self._velocities[index]
        self.assign_add(mean, (gradient - mean) * (1 - self.beta_1))
        self.assign_add(square, (gradient * gradient - square) * (1 - self.beta_2))
        step = ops.cast(self.iterations + 1, variable.dtype)
        direction = (
            mean / (1 - self.beta_1**step) / (ops.sqrt(square / (1 - self.beta_2**step)) + self.epsilon)
        )
        if _is_matrix(variable):
            direction += self.penalty * variable
            direction *= _ratio(_norm(variable), _norm(direction))
        self.assign_sub(variable, learning_rate * direction)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "penalty": self.penalty}


def optimizer_for(model: Any, recipe: Recipe, rate: float, **options: Any) -> Any:
    """`options` are for the optimizer's constructor."""
    name = recipe.dense_rule
    options |= {"name": name, "global_clipnorm": recipe.clip_norm}
    if name in ("sgd", "lars"):
        options["momentum"] = recipe.dense_momentum
    if name in ("lars", "lamb"):
        return (Lars if name == "lars" else Lamb)(rate, penalty=recipe.weight_decay, **options)
    kind = {"sgd": keras.optimizers.SGD, "adagrad": keras.optimizers.Adagrad, "adam": keras.optimizers.Adam}
    optimizer = kind[name](rate, weight_decay=recipe.weight_decay or None, **options)
    optimizer.exclude_from_weight_decay([v for v in model.trainable_variables if not _is_matrix(v)])
    return optimizer
