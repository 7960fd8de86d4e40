"""The typed fields of a flow's trigger form, and what they change in one run."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar, get_args

from airflow.sdk import Context, Param

from starloom.spec.job import Spec
from starloom.spec.resources import Priority
from starloom.spec.schema import validate
from starloom.spec.supervised import SupervisedSpec

S = TypeVar("S", bound=Spec | SupervisedSpec)

#: Each field's section in a spec, its title and its JSON Schema. None names a location, since whoever may
#: trigger a DAG could then read whatever its connections can.
_OF_SPECS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "epochs": ("training", "Epochs", {"type": ["integer", "null"], "minimum": 1}),
    "learning_rate": ("training", "Learning rate", {"type": ["number", "null"], "exclusiveMinimum": 0}),
    "batch_size": ("training", "Batch size", {"type": ["integer", "null"], "minimum": 1}),
    "workers": ("resources", "Workers", {"type": ["integer", "null"], "minimum": 1, "maximum": 1024}),
    "priority": (
        "resources",
        "Priority",
        {
            "type": ["string", "null"],
            "enum": [None, *get_args(Priority)],
            "values_display": {"null": "As in the spec"},
        },
    ),
}


def for_training(spec: Spec | SupervisedSpec) -> dict[str, Param]:
    """They start out empty, so that a run which is cleared follows the spec as it is by then."""
    return {
        name: Param(
            None, f"If empty, the spec's: {getattr(getattr(spec, section), name)}.", title=title, **schema
        )
        for name, (section, title, schema) in _OF_SPECS.items()
    }


def for_publishing() -> dict[str, Param]:
    meaning = "Turn this off to try settings out without changing what is served."
    return {"publish": Param(True, meaning, title="Publish", type="boolean")}


def for_streams() -> dict[str, Param]:
    return {
        "restart": Param(
            False,
            "Have the job save its place and stop, and start a new one.",
            title="Restart",
            type="boolean",
        ),
        "max_lag": Param(
            None,
            "Fail this run if more records are waiting. If empty, the DAG's own limit holds.",
            title="Most records waiting",
            type=["integer", "null"],
            minimum=0,
        ),
    }


def answers(context: Context, fields: Collection[str]) -> dict[str, Any]:
    return {name: value for name in fields if (value := context["params"].get(name)) is not None}


def applied(spec: S, given: Mapping[str, Any]) -> S:
    if not (names := given.keys() & _OF_SPECS.keys()):
        return spec
    whole = spec.model_dump(mode="json")
    for name in names:
        whole[_OF_SPECS[name][0]][name] = given[name]
    if fewest := whole["resources"]["min_workers"]:
        whole["resources"]["min_workers"] = min(fewest, whole["resources"]["workers"])
    return validate(type(spec), whole, "The run's parameters")
