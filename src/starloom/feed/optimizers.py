"""The optimizers: a kernel for table rows, and the same rule from Keras for the dense model.

A row is its weights followed by the optimizer's state. Only the rows of a batch are updated.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from starloom.feed.routing import AHEAD
from starloom.jit import Array, inline, kernel, prefetch
from starloom.spec.job import OptimizerName, Spec

_F = np.float32
_SGD, _ADAGRAD, _ADAM, _FTRL = range(4)
_CODES = {"sgd": _SGD, "adagrad": _ADAGRAD, "adam": _ADAM, "ftrl": _FTRL}
_DEFAULT_RATES = {"sgd": 0.1, "adagrad": 0.05, "adam": 0.003, "ftrl": 0.05}
_BETA_1, _BETA_2, _ADAM_EPSILON = 0.9, 0.999, 1e-8

#: Adagrad's and FTRL's first sum of squares, for the gradient of a *summed* loss. Ours is the mean,
#: so this is divided by the batch size squared; left whole, it would keep rare ids from learning.
_FIRST_SQUARES = 0.01
DENSE_FIRST_SQUARES = 1e-6


@dataclass(frozen=True)
class RowOptimizer:
    name: OptimizerName
    rate: float
    first_squares: float = 0.0
    #: The gradient of `embedding_l2`, added before the rule is applied.
    decay: float = 0.0
    ftrl_l1: float = 0.0
    ftrl_l2: float = 0.0

    @classmethod
    def of(cls, spec: Spec) -> "RowOptimizer":
        training = spec.training
        return cls(
            training.optimizer,
            training.learning_rate or _default_rate(training.optimizer, spec),
            _FIRST_SQUARES / training.batch_size**2,
            spec.model.embedding_l2,
            training.ftrl.l1,
            training.ftrl.l2,
        )

    @property
    def first_state(self) -> tuple[float, ...]:
        """What each of a new row's state vectors is filled with."""
        squares = self.first_squares
        return {"sgd": (), "adagrad": (squares,), "adam": (0.0, 0.0), "ftrl": (squares, 0.0)}[self.name]

    def update(self, values: Array, rows: Array, gradients: Array, step: int, rate_scale: float) -> None:
        rate = self.rate * rate_scale
        if self.name == "adam":
            rate *= math.sqrt(1 - _BETA_2**step) / (1 - _BETA_1**step)
        settings = (_F(number) for number in (rate, self.decay, self.ftrl_l1, self.ftrl_l2))
        _update(_CODES[self.name], values, rows, gradients, *settings)


def _default_rate(name: str, spec: Spec) -> float:
    # No layer amplifies a linear model's weights, so they have further to go.
    return _DEFAULT_RATES[name] * (5 if spec.model.kind == "lr" else 1)


def dense_optimizer(spec: Spec, model: Any) -> Any:
    from starloom.training.optimizers import DEFAULT_RATES, optimizer_for

    training = spec.training
    name = training.dense_rule
    inherited = training.learning_rate if training.dense_optimizer in (None, training.optimizer) else None
    usual = _default_rate(name, spec) if name in _DEFAULT_RATES else DEFAULT_RATES[name]
    options = {
        "adam": {"beta_1": _BETA_1, "beta_2": _BETA_2, "epsilon": _ADAM_EPSILON},
        "adagrad": {"initial_accumulator_value": DENSE_FIRST_SQUARES, "epsilon": 0.0},
    }
    return optimizer_for(
        model, training, training.dense_learning_rate or inherited or usual, **options.get(name, {})
    )


@inline
def _adagrad(weight: _F, squares: _F, gradient: _F, rate: _F) -> tuple[_F, _F]:
    squares += gradient * gradient
    return weight - rate * gradient / np.sqrt(squares), squares


@inline
def _adam(weight: _F, mean: _F, square: _F, gradient: _F, rate: _F) -> tuple[_F, _F, _F]:
    mean += (gradient - mean) * _F(1 - _BETA_1)
    square += (gradient * gradient - square) * _F(1 - _BETA_2)
    return weight - rate * mean / (np.sqrt(square) + _F(_ADAM_EPSILON)), mean, square


@inline
def _ftrl(weight: _F, squares: _F, linear: _F, gradient: _F, rate: _F, l1: _F, l2: _F) -> tuple[_F, _F, _F]:
    """FTRL-Proximal, from McMahan et al., "Ad Click Prediction: a View from the Trenches".

    While a weight is not zero, the paper's z is worked back from it. That is the same number, but
    lets the weight keep its random start, and stay where it is when the rate is cut.
    """
    before, squares = np.sqrt(squares), squares + gradient * gradient
    if weight != 0:
        linear = -weight * (before / rate + l2) - np.copysign(l1, weight)
    linear += gradient - (np.sqrt(squares) - before) / rate * weight
    return (min(max(linear, -l1), l1) - linear) / (np.sqrt(squares) / rate + l2), squares, linear


@kernel
def _update(
    code: int, values: Array, rows: Array, gradients: Array, rate: _F, decay: _F, l1: _F, l2: _F
) -> None:
    dim = np.uint64(gradients.shape[1])
    flat = values.reshape(-1)
    for i in range(len(rows)):
        upcoming = rows[min(i + AHEAD, len(rows) - 1)] * values.shape[1]
        for line in range(0, values.shape[1], 16):
            prefetch(flat, upcoming + line)
        if rows[i] < 0:
            continue
        row, gradient = values[np.uint64(rows[i])], gradients[i]
        if code == _SGD:
            for d in range(dim):
                row[d] -= rate * (gradient[d] + decay * row[d])
        elif code == _ADAGRAD:
            for d in range(dim):
                row[d], row[dim + d] = _adagrad(row[d], row[dim + d], gradient[d] + decay * row[d], rate)
        elif code == _ADAM:
            for d in range(dim):
                a, b = dim + d, dim + dim + d
                row[d], row[a], row[b] = _adam(row[d], row[a], row[b], gradient[d] + decay * row[d], rate)
        else:
            for d in range(dim):
                a, b = dim + d, dim + dim + d
                row[d], row[a], row[b] = _ftrl(
                    row[d], row[a], row[b], gradient[d] + decay * row[d], rate, l1, l2
                )
