"""The metric gate that a version passes before it is published."""

import math
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass

from starloom.errors import SpecError
from starloom.spec.job import Spec
from starloom.spec.schema import suggest

#: A metric is None where it is undefined, such as AUC over one class.
Metrics = dict[str, float | None]

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


def metric_key(spec: Spec, label: str, metric: str) -> str:
    """The first label's metrics go by their bare names, and the others' by `label/metric`."""
    return metric if label == spec.data.label[0] else f"{label}/{metric}"


def metric_names(spec: Spec) -> list[str]:
    """The metrics that evaluating a model of this spec reports."""
    binary = ["auc", "logloss", "calibration", *(["user_auc"] if spec.data.user else [])]
    return [
        metric_key(spec, label, metric)
        for label, loss in spec.losses.items()
        for metric in (binary if loss.kind == "binary" else ["mse"])
    ]


@dataclass(frozen=True)
class Condition:
    metric: str
    comparison: str
    bound: float


class Gate:
    """Conditions such as `{"auc": ">= 0.7", "calibration": "> 0.9, < 1.1"}`. All must hold."""

    def __init__(self, conditions: Mapping[str, str]) -> None:
        self.conditions = [
            _parse(metric, part) for metric, text in conditions.items() for part in str(text).split(",")
        ]

    def check_metrics(self, spec: Spec) -> None:
        """Refuse a condition on a metric that this spec never reports."""
        known = metric_names(spec)
        for metric in (condition.metric for condition in self.conditions):
            if metric not in known:
                raise SpecError(f'publish_if: there is no metric "{metric}". {suggest(metric, known)}')

    def objections(self, metrics: Metrics) -> list[str]:
        """Why these metrics do not pass. A missing or undefined metric never does."""
        found = []
        for c in self.conditions:
            value = metrics.get(c.metric)
            if value is None or not _COMPARISONS[c.comparison](value, c.bound):
                actual = "not known" if value is None else f"{value:.6g}"
                found.append(f"{c.metric} is {actual}, and must be {c.comparison} {c.bound:g}")
        return found


def _parse(metric: str, text: str) -> Condition:
    found = re.fullmatch(r"\s*([<>]=?)\s*(-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*", text)
    if not found or not math.isfinite(float(found[2])):
        raise SpecError(f'publish_if: {metric}: "{text.strip()}" is not a condition like ">= 0.7".')
    return Condition(metric, found[1], float(found[2]))
