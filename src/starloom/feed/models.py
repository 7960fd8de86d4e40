"""The built-in models. Each is a function like a user's own: from inputs to a logit per label.

Checkpoints find weights by their layer's name, so the names here are part of the stored format.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from keras import layers, ops

from starloom.feed.inputs import Inputs, flatten
from starloom.spec.job import Model

Logits = dict[str, Any]


def lr(inputs: Inputs) -> Logits:
    """Logistic regression: a weight for each id and for each number."""
    [label] = inputs.spec.data.label
    terms = [ops.sum(field, axis=1) for field in inputs.fields()]
    # Without numbers, this layer is still needed for its bias.
    rest = inputs.numbers if inputs.numbers is not None else ops.zeros_like(terms[0])
    return {label: sum(terms, layers.Dense(1, kernel_initializer="zeros", name="linear")(rest))}


def deepfm(inputs: Inputs) -> Logits:
    """Guo et al., "DeepFM: A Factorization-Machine based Neural Network for CTR Prediction".

    An id's first-order weight is read from its vector by a learned projection, which spares every
    row a separate number.
    """
    fields = inputs.fields()
    fields_BFD = _one_width(fields)
    total_BD = ops.sum(fields_BFD, axis=1)
    pairs_B1 = 0.5 * ops.sum(
        ops.square(total_BD) - ops.sum(ops.square(fields_BFD), axis=1), axis=1, keepdims=True
    )
    deep = _mlp(_with_numbers(inputs, fields), inputs.spec.model, "deep")
    return {label: logit + pairs_B1 for label, logit in _heads(inputs, [deep, total_BD]).items()}


def dcn_v2(inputs: Inputs) -> Logits:
    """Wang et al., "DCN V2: Improved Deep & Cross Network", in its parallel form."""
    first = crossed = _join(_with_numbers(inputs, inputs.fields()))
    for i in range(inputs.spec.model.cross_layers):
        crossed = first * layers.Dense(first.shape[1], name=f"cross_{i}")(crossed) + crossed
    return _heads(inputs, [crossed, _mlp([first], inputs.spec.model, "deep")])


def dlrm(inputs: Inputs) -> Logits:
    """Naumov et al., "Deep Learning Recommendation Model for Personalization"."""
    model = inputs.spec.model
    vectors_BFD = _one_width(inputs.fields())
    # The paper passes on only products of ids. Their sum lets a rare id have an effect of its own.
    direct = [ops.sum(vectors_BFD, axis=1)]
    if inputs.numbers is not None:
        direct.append(_mlp([inputs.numbers], model, "bottom", [64, vectors_BFD.shape[2]]))
        vectors_BFD = ops.concatenate([vectors_BFD, ops.expand_dims(direct[-1], 1)], axis=1)
    count = vectors_BFD.shape[1]
    products = flatten(ops.matmul(vectors_BFD, ops.transpose(vectors_BFD, (0, 2, 1))))
    above_diagonal = np.flatnonzero(np.triu(np.ones((count, count)), 1)).tolist()
    pairs = [layers.Lambda(lambda x: ops.take(x, above_diagonal, axis=1))(products)] if count > 1 else []
    return _heads(inputs, [_mlp([*direct, *pairs], model, "top")])


def din(inputs: Inputs) -> Logits:
    """Zhou et al., "Deep Interest Network for Click-Through Rate Prediction"."""
    features = inputs.spec.features
    interests = []
    for i, sequence in enumerate(features.sequence):
        target = features.target_of(sequence)
        assert target, "the spec checks this"
        history_BLD, candidate_BD = inputs[sequence.name], inputs[target.name]
        candidate_BLD = ops.repeat(ops.expand_dims(candidate_BD, 1), sequence.max_length, axis=1)
        compared = ops.concatenate([history_BLD, candidate_BLD, history_BLD * candidate_BLD], axis=2)
        hidden = layers.Dense(36, activation="silu", name=f"attention_{i}_hidden")(compared)
        # As in the paper, the weights are not normalised: their sum tells how strong the interest is.
        weights_BL1 = layers.Dense(1, activation="sigmoid", name=f"attention_{i}")(hidden)
        interest_BD = ops.sum(weights_BL1 * history_BLD, axis=1)
        interests += [interest_BD, interest_BD * candidate_BD]
    everything = _with_numbers(inputs, [*inputs.fields(sequences=False), *interests])
    return _heads(inputs, [_mlp(everything, inputs.spec.model, "deep")])


BUILT_IN: dict[str, Callable[[Inputs], Logits]] = {f.__name__: f for f in (lr, deepfm, dcn_v2, dlrm, din)}


class _DenseOverParts(layers.Layer):  # type: ignore[misc]
    """`Dense` on tensors as if they were side by side, without the copy or its unused gradients."""

    def __init__(self, units: int, *, use_bias: bool, name: str) -> None:
        super().__init__(name=name)
        self.units, self.use_bias = units, use_bias

    def build(self, shapes: list[tuple[int, int]]) -> None:
        self.bounds = [0, *accumulate(shape[1] for shape in shapes)]
        self.kernel = self.add_weight(
            shape=(self.bounds[-1], self.units), initializer="glorot_uniform", name="kernel"
        )
        self.bias = (
            self.add_weight(shape=(self.units,), initializer="zeros", name="bias") if self.use_bias else 0.0
        )

    def call(self, parts: list[Any]) -> Any:
        kernels = (self.kernel[start:stop] for start, stop in pairwise(self.bounds))
        return sum(map(ops.matmul, parts, kernels), self.bias)


def _join(tensors: Sequence[Any]) -> Any:
    return ops.concatenate(list(tensors), axis=1) if len(tensors) > 1 else tensors[0]


def _with_numbers(inputs: Inputs, tensors: Sequence[Any]) -> list[Any]:
    return [*map(flatten, tensors), *([] if inputs.numbers is None else [inputs.numbers])]


def _one_width(fields: Sequence[Any]) -> Any:
    """Project narrower fields to the widest dim, so that they can be multiplied with each other."""
    dim = max(field.shape[2] for field in fields)
    return _join(
        [
            field if field.shape[2] == dim else layers.Dense(dim, use_bias=False, name=f"widen_{i}")(field)
            for i, field in enumerate(fields)
        ]
    )


def _mlp(tensors: list[Any], model: Model, name: str, widths: Sequence[int] | None = None) -> Any:
    for i, width in enumerate(model.hidden if widths is None else widths):
        tensor = _DenseOverParts(width, use_bias=not model.batch_norm, name=f"{name}_{i}")(tensors)
        if model.batch_norm:
            # Keras's momentum of 0.99 takes hundreds of steps to forget its start.
            tensor = layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=f"{name}_{i}_norm")(tensor)
        tensor = ops.relu(tensor)
        if model.dropout:
            tensor = layers.Dropout(model.dropout)(tensor)
        tensors = [tensor]
    return _join(tensors)


def _heads(inputs: Inputs, tensors: Sequence[Any]) -> Logits:
    joined = _join(tensors)
    return {
        label: layers.Dense(1, name=f"head_{i}")(joined) for i, label in enumerate(inputs.spec.data.label)
    }
