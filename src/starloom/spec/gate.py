"""The metric gate that a version passes before it is published."""

import math
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass

from starloom.errors import SpecError
from starloom.spec.job import Spec
from starloom.spec.kinds import AnySpec
from starloom.spec.schema import suggest

#: A metric is None where it is undefined, such as AUC over one class.
Metrics = dict[str, float | None]

#: Before the names of what the parent, and the served version, scored on a job's rows.
PARENT, SERVED = "parent/", "served/"

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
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
    #: Whether the bound is added to what the served version scores on the same rows.
    is_relative: bool = False


class Gate:
    """Conditions such as `{"auc": ">= served - 0.002", "calibration": "> 0.9, < 1.1"}`. All must hold."""

    def __init__(self, conditions: Mapping[str, str]) -> None:
        self.conditions = [
            _parse(metric, part) for metric, text in conditions.items() for part in str(text).split(",")
        ]

    @property
    def is_relative(self) -> bool:
        return any(condition.is_relative for condition in self.conditions)

    def check_metrics(self, spec: AnySpec, *, may_compare: bool = False) -> None:
        """Refuse a condition on a metric that this spec never reports."""
        if self.is_relative and not may_compare:
            raise SpecError("publish_if: only the batch online flow can compare with `served`.")
        if not isinstance(spec, Spec):
            return  # only the user's code knows them
        known = metric_names(spec)
        for metric in (condition.metric for condition in self.conditions):
            if metric not in known:
                raise SpecError(f'publish_if: there is no metric "{metric}". {suggest(metric, known)}')

    def objections(self, metrics: Metrics) -> list[str]:
        """Why these metrics do not pass. A missing or undefined metric never does."""
        found = []
        for c in self.conditions:
            value, rival = metrics.get(c.metric), metrics.get(SERVED + c.metric) if c.is_relative else 0.0
            if value is None:
                found.append(f"{c.metric} is not known, and must be {c.comparison} {_describe(c)}")
            # While nothing is served, there is nothing to fall short of.
            elif rival is not None and not _COMPARISONS[c.comparison](value, rival + c.bound):
                against = f", where served is {rival:.6g}" if c.is_relative else ""
                found.append(f"{c.metric} is {value:.6g}, and must be {c.comparison} {_describe(c)}{against}")
        return found


def check_interval_spec(spec: Spec, gate: Mapping[str, str], *, is_validated: bool) -> None:
    """What must hold of a job that is a step of a lineage."""
    spec.training.check_makes_version()
    if spec.training.parent:
        raise SpecError(
            "training.parent: the lineage chooses each parent. Give the flow a `base` to start from."
        )
    if gate and not (is_validated or spec.data.split):
        raise SpecError("publish_if: a gate needs `validation` samples or data.split to judge on.")
    Gate(gate).check_metrics(spec, may_compare=True)


def _describe(c: Condition) -> str:
    return (f"served {c.bound:+g}" if c.bound else "served") if c.is_relative else f"{c.bound:g}"


def _parse(metric: str, text: str) -> Condition:
    found = re.fullmatch(rf"\s*([<>]=?)\s*(?:(-?{_NUMBER})|(served)\s*([-+]\s*{_NUMBER})?)\s*", text)
    bound = float("".join((found[2] or found[4] or "0").split())) if found else math.nan
    if not found or not math.isfinite(bound):
        raise SpecError(
            f'publish_if: {metric}: "{text.strip()}" is not a condition like ">= 0.7" or ">= served - 0.01".'
        )
    return Condition(metric, found[1], bound, bool(found[3]))
