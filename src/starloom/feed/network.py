"""Building a spec's dense model, and its loss."""

import math
import pkgutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from starloom.errors import SpecError
from starloom.feed.decoding import LABELS, WEIGHTS
from starloom.feed.inputs import Inputs
from starloom.feed.layout import groups_of
from starloom.feed.models import BUILT_IN
from starloom.feed.optimizers import dense_optimizer
from starloom.spec import code
from starloom.spec.job import Spec
from starloom.training.descent import Descent, LossFunction, start_afresh
from starloom.training.replica import TrainingReplica, any_batch


@contextmanager
def own_code(sources: Mapping[str, str]) -> Iterator[None]:
    """Import from a version's bundle for a while, though another version's modules have the same names."""
    tops = {name.partition("/")[0].removesuffix(".py") for name in sources}

    def take_out() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}

    with tempfile.TemporaryDirectory() as folder:
        code.unpack(sources, Path(folder))
        others = take_out()
        sys.path.insert(0, folder)
        try:
            yield
        finally:
            sys.path.remove(folder)
            take_out()
            sys.modules.update(others)


def build_model(spec: Spec) -> Any:
    """A Keras model whose first output is the logits, [batch, labels]."""
    start_afresh(spec.training.seed, spec.training.precision)
    kind, labels = spec.model.kind, spec.data.label
    try:
        function = BUILT_IN.get(kind) or pkgutil.resolve_name(kind)
    except (ImportError, AttributeError) as error:
        raise SpecError(f"model.kind: {kind} cannot be imported on the workers: {error}") from None
    inputs = Inputs(spec)
    logits = function(inputs, **spec.model.options)
    if not isinstance(logits, Mapping) or set(logits) != set(labels):
        got = list(logits) if isinstance(logits, Mapping) else type(logits).__name__
        raise SpecError(f"model.kind: {kind} must return a logit for each of {labels}, and returned {got}.")
    for label, logit in logits.items():
        if math.prod(logit.shape[1:]) != 1:
            raise SpecError(
                f'model.kind: {kind} gives "{label}" the shape {logit.shape}; expected [batch, 1].'
            )
    columns = [ops.reshape(ops.cast(logits[label], "float32"), (-1, 1)) for label in labels]
    # The inputs are outputs too, because Keras refuses a model that leaves one unused.
    return keras.Model(inputs.fed, [ops.concatenate(columns, axis=1), *inputs.fed.values()])


def build_replica(spec: Spec) -> TrainingReplica:
    model = build_model(spec)
    descent = Descent(
        model, any_batch(model.input), dense_optimizer(spec, model), loss_of(spec), spec.training
    )
    return TrainingReplica(descent, [group.name for group in groups_of(spec)])


def _row_losses(kind: str, logits: Any, labels: Any) -> Any:
    if kind == "binary":
        return tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)
    return tf.square(logits - labels)


def loss_of(spec: Spec) -> LossFunction:
    def total(outputs: Any, targets: Mapping[str, Any]) -> Any:
        logits_BT = outputs[0]
        per_label = [
            loss.weight * _row_losses(loss.kind, logits_BT[:, t], targets[LABELS][:, t])
            for t, loss in enumerate(spec.losses.values())
        ]
        if (kept := spec.data.keep_negatives) < 1:
            # The first label's scores are corrected afterwards. For the others, a negative that was
            # kept stands for those that were not.
            stands_for = tf.where(targets[LABELS][:, 0] > 0, 1.0, 1 / kept)
            per_label[1:] = [stands_for * losses for losses in per_label[1:]]
        return tf.reduce_sum(sum(per_label) * targets[WEIGHTS])

    return total
