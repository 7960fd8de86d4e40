"""A model's metrics over rows that are spread across workers."""

import numpy as np

from starloom.jit import Array
from starloom.spec.gate import Metrics, metric_key
from starloom.spec.job import Spec
from starloom.training.auc import auc, user_auc
from starloom.training.communicator import Communicator


def probabilities(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def correction_of(spec: Spec) -> Array:
    """Added to the logits: keeping a share of the negatives divided the learnt odds by that share."""
    correction = np.zeros(len(spec.data.label), np.float32)
    correction[0] = np.log(spec.data.keep_negatives)
    return correction


def scores_of(spec: Spec, logits_BT: Array) -> list[Array]:
    """What users are given for each label: a probability, or the number itself."""
    return [
        probabilities(column) if loss.kind == "binary" else column
        for column, loss in zip(logits_BT.T, spec.losses.values(), strict=True)
    ]


def measure(
    spec: Spec, team: Communicator, logits_BT: Array, labels_BT: Array, weights: Array, users: Array
) -> Metrics:
    def ratio(above: Array, below: Array | float = 1.0) -> float | None:
        top, bottom = team.sum(np.array([(weights * each).sum(dtype=np.float64) for each in (above, below)]))
        return float(top / bottom) if bottom else None

    metrics: Metrics = {}
    for t, (label, loss) in enumerate(spec.losses.items()):
        logits, labels = logits_BT[:, t], labels_BT[:, t]
        if loss.kind == "mse":
            found = {"mse": ratio(np.square(logits - labels, dtype=np.float64))}
        else:
            found = {
                "auc": auc(team, logits, labels, weights),
                "logloss": ratio(np.logaddexp(0, logits * (1 - 2 * labels))),
                "calibration": ratio(probabilities(logits), labels),
            }
            if spec.data.user:
                found["user_auc"] = user_auc(team, users, logits, labels, weights)
        metrics |= {metric_key(spec, label, name): value for name, value in found.items()}
    return metrics
