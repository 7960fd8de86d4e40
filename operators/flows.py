"""Whole DAGs in one call."""

import inspect
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, CronDataIntervalTimetable, DeltaDataIntervalTimetable, Param, XComArg

from starloom.errors import SpecError
from starloom.operators import forms
from starloom.operators.base import Location, StarloomOperator
from starloom.operators.catalog import PinSamplesOperator, PublishOperator
from starloom.operators.hook import StarloomHook
from starloom.operators.jobs import EvaluateOperator, ExportCheckpointOperator, StageOperator, TrainOperator
from starloom.operators.online import TrainIntervalOperator
from starloom.operators.sensors import PartitionSensor
from starloom.operators.streams import PredictStreamOperator, TrainStreamOperator
from starloom.spec.gate import Gate
from starloom.spec.job import Spec
from starloom.spec.loading import LoadedSpec, SpecSource, load_spec, load_trainable
from starloom.spec.schema import suggest
from starloom.spec.supervised import SupervisedSpec

Locations = Location | Sequence[Location]

_WATCHING: dict[str, Any] = {"schedule": timedelta(minutes=1), "catchup": False, "max_active_runs": 1}


def batch_offline(dag_id: str, *, spec: SpecSource, **arguments: Any) -> DAG:
    """Each run trains a feed model afresh on its own samples, and publishes it if it passes the gate.

    :param spec: a YAML file, relative to the calling file, or a mapping.
    :param arguments: those of `_train_and_publish`, and of `DAG`, whose `default_args` reach every task.
    """
    dag_file = inspect.stack(0)[1].filename
    return _train_and_publish(dag_id, dag_file, load_spec(spec, Path(dag_file).parent), **arguments)


def supervised(dag_id: str, *, spec: SpecSource, **arguments: Any) -> DAG:
    """As `batch_offline`, for a spec that names a `task`."""
    dag_file = inspect.stack(0)[1].filename
    loaded = load_trainable(spec, Path(dag_file).parent)
    if not isinstance(loaded.spec, SupervisedSpec):
        raise SpecError(
            "task: a supervised spec names its task's class. For a feed model, use batch_offline."
        )
    return _train_and_publish(dag_id, dag_file, loaded, **arguments)


def batch_online(dag_id: str, *, spec: SpecSource, samples: Locations, **arguments: Any) -> DAG:
    """Each run trains a child of the version before it on the run's own partition.

    :param arguments: those of `TrainIntervalOperator`, and those of `DAG`. `catchup` is on by default.
    """
    dag_file, own = inspect.stack(0)[1].filename, _take_out(arguments, TrainIntervalOperator)
    if not (arguments.get("schedule") and arguments.get("start_date")):
        raise SpecError("schedule: a lineage needs intervals, so give a `schedule` and a `start_date`.")
    loaded = load_spec(spec, Path(dag_file).parent)
    about = f"Goes on training {loaded.spec.name} on each interval's samples, in order."
    with _dag(dag_id, dag_file, about, {"catchup": True} | arguments) as dag:
        own["form"] = _ask(dag, forms.for_training(loaded.spec))
        TrainIntervalOperator(task_id="train", spec=loaded, samples=samples, **own)
    return dag


def streaming_training(dag_id: str, *, spec: SpecSource, **arguments: Any) -> DAG:
    """Keep one job training on the spec's `stream`, and check on it every minute.

    :param arguments: those of `TrainStreamOperator`, and those of `DAG`.
    """
    dag_file, own = inspect.stack(0)[1].filename, _take_out(arguments, TrainStreamOperator)
    loaded = load_spec(spec, Path(dag_file).parent)
    about = f"Keeps a job training {loaded.spec.name} on a Kafka topic. Pausing the DAG stops it."
    with _dag(dag_id, dag_file, about, _WATCHING | arguments) as dag:
        own["form"] = _ask(dag, forms.for_streams())
        TrainStreamOperator(task_id="train", spec=loaded, **own)
    return dag


def streaming_prediction(
    dag_id: str, *, model: str, requests: str | Mapping[str, Any], scores: str, **arguments: Any
) -> DAG:
    """Keep one job scoring the requests of one topic into another, and check on it every minute.

    :param arguments: those of `PredictStreamOperator`, and those of `DAG`.
    """
    own = _take_out(arguments, PredictStreamOperator)
    about = f"Keeps a job scoring requests from Kafka with {model}. Pausing the DAG stops it."
    with _dag(dag_id, inspect.stack(0)[1].filename, about, _WATCHING | arguments) as dag:
        own["form"] = _ask(dag, forms.for_streams())
        PredictStreamOperator(task_id="predict", model=model, requests=requests, scores=scores, **own)
    return dag


def _train_and_publish(
    dag_id: str,
    dag_file: str,
    loaded: LoadedSpec[Spec | SupervisedSpec],
    *,
    samples: Locations | None = None,
    validation: Locations | None = None,
    holdout: Locations | None = None,
    publish_if: Mapping[str, str] | None = None,
    wait_for_marker: timedelta | None = None,
    stage_to: Location | None = None,
    export_to: Location | None = None,
    conn_id: str = StarloomHook.default_conn_name,
    aws_conn_id: str | None = None,
    cos_conn_id: str | None = None,
    hdfs_conn_id: str | None = None,
    **dag_arguments: Any,
) -> DAG:
    """Locations may hold `{start:%Y-%m-%d}` and `{end:...}`, from the run's interval in the DAG's zone.

    :param samples: in place of the spec's `data.train`; `validation` likewise.
    :param holdout: what the gate judges on. By default the validation samples.
    :param publish_if: conditions such as `{"auc": ">= 0.7"}`.
    :param wait_for_marker: how long to wait for `_SUCCESS` in each location before it is pinned.
    :param stage_to: a folder in which the training samples are first converted to Parquet.
    :param export_to: a folder that gets a copy of each version's checkpoint.
    """
    samples, validation = samples or loaded.spec.data.train, validation or loaded.spec.data.validation
    if not samples:
        raise SpecError("samples: say where they are, here or as the spec's data.train.")
    splits = isinstance(loaded.spec, Spec) and loaded.spec.data.split
    if publish_if and not (validation or holdout or splits):
        raise SpecError("publish_if: a gate needs `validation` or `holdout` samples to judge on.")
    Gate(publish_if or {}).check_metrics(loaded.spec)

    about = f"Trains {loaded.spec.name} afresh on each run's samples, and publishes it if it passes its gate."
    with _dag(dag_id, dag_file, about, dag_arguments) as dag:
        shared: dict[str, Any] = {
            "conn_id": conn_id,
            "aws_conn_id": aws_conn_id,
            "cos_conn_id": cos_conn_id,
            "hdfs_conn_id": hdfs_conn_id,
        }
        workers = loaded.spec.resources.min_workers or loaded.spec.resources.workers
        pinned = {
            name: _pin(name, places, wait_for_marker, shared, whole=not isinstance(loaded.spec, Spec))
            for name, places in {"samples": samples, "validation": validation, "holdout": holdout}.items()
            if places
        }
        if stage_to:
            stage = StageOperator(
                task_id="stage",
                spec=loaded,
                samples=pinned["samples"],
                destination=stage_to,
                workers=workers,
                **shared,
            )
            pinned["samples"] = XComArg(stage, "snapshot")
        train = TrainOperator(
            task_id="train",
            spec=loaded,
            samples=pinned["samples"],
            validation=pinned.get("validation"),
            form=_ask(dag, forms.for_training(loaded.spec)),
            **shared,
        )
        model, evaluation = XComArg(train, "model"), None
        if (judged_on := pinned.get("holdout", pinned.get("validation"))) is not None:
            evaluate = EvaluateOperator(
                task_id="evaluate", model=model, samples=judged_on, workers=workers, **shared
            )
            evaluation = XComArg(evaluate, "job")
        publish = PublishOperator(
            task_id="publish",
            name=loaded.spec.name,
            model=model,
            publish_if=publish_if,
            evaluation=evaluation,
            form=_ask(dag, forms.for_publishing()),
            **shared,
        )
        if export_to:
            # Before publishing, so that whoever follows the asset finds the copy there.
            (
                ExportCheckpointOperator(task_id="export", model=model, destination=export_to, **shared)
                >> publish
            )
    return dag


def _take_out(arguments: dict[str, Any], operator: type[StarloomOperator]) -> dict[str, Any]:
    """The arguments that are the operator's own. The rest must be the DAG's."""
    ours = (kind for kind in operator.__mro__ if issubclass(kind, StarloomOperator))
    names = {name for kind in ours for name in inspect.signature(kind.__init__).parameters} - {
        "self",
        "kwargs",
    }
    known = [*sorted(names), *inspect.signature(DAG).parameters]
    if unknown := arguments.keys() - known:
        raise SpecError(f'There is no argument "{min(unknown)}". {suggest(min(unknown), known)}')
    return {name: arguments.pop(name) for name in names & arguments.keys()}


def _pin(
    name: str, places: Locations, patience: timedelta | None, shared: dict[str, Any], *, whole: bool
) -> XComArg:
    pin = PinSamplesOperator(task_id=f"pin_{name}", samples=places, whole=whole, **shared)
    if patience:
        PartitionSensor(task_id=f"wait_for_{name}", samples=places, timeout=patience, **shared) >> pin
    return pin.output


def _ask(dag: DAG, fields: dict[str, Param]) -> list[str]:
    """Add to the trigger form. A name that the DAG's own params have stays theirs."""
    added = [name for name in fields if name not in dag.params]
    dag.params.update({name: fields[name] for name in added})
    return added


def _dag(dag_id: str, dag_file: str, about: str, arguments: dict[str, Any]) -> DAG:
    guide = f"{about}\n\nA task's **Starloom** tab shows why its job waits, its charts and its log."
    arguments = {"description": about, "doc_md": guide} | arguments
    dag = DAG(dag_id, **arguments)
    # Airflow 3 gives a plain cron or timedelta schedule an empty data interval.
    schedule = arguments.get("schedule")
    if isinstance(schedule, timedelta):
        dag.timetable = DeltaDataIntervalTimetable(schedule)
    elif isinstance(schedule, str) and schedule not in ("@once", "@continuous"):
        dag.timetable = CronDataIntervalTimetable(schedule, dag.timezone)
    dag.fileloc = dag_file
    return dag
