"""Operators that only make an entry in the catalog, and so have nothing to wait for."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow.sdk import Asset, Context, XComArg
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from starloom.operators import forms, intervals
from starloom.operators.base import Location, StarloomOperator, checked_locations, no_retry_on_bad_input
from starloom.operators.hook import StarloomHook
from starloom.operators.links import ModelLink
from starloom.spec.api import VersionView
from starloom.spec.gate import Gate, Metrics


def model_asset(name: str) -> Asset:
    """Gets an event for each published version. Schedule a DAG on it to follow a model."""
    return Asset(name=f"starloom:{name}", uri=f"starloom://models/{name}", group="model")


class PinSamplesOperator(StarloomOperator):
    """Record which files some locations hold now, and return the snapshot's id.

    Samples that are not there yet fail the task in the ordinary way, so its retries wait for them.

    :param whole: for a supervised task: keep files that are empty, or whose names start with `_`.
    """

    template_fields: Sequence[str] = ("samples",)

    def __init__(
        self, *, samples: Location | XComArg | Sequence[Location], whole: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.whole = whole
        self.samples: Any = checked_locations(samples)

    def execute(self, context: Context) -> str:
        with no_retry_on_bad_input():
            places = self.locate_all(self.samples, context)
            client, access = StarloomHook(self.conn_id).get_conn(), self.access()
        snapshot = client.pin(places, access, whole=self.whole)
        self.log.info("Pinned %s as snapshot %s.", ", ".join(places), snapshot)
        return snapshot


class MountDatasetOperator(StarloomOperator):
    """Pin one version of a dataset, and return the snapshot's id. Each job that reads it gets its own mount.

    The task fails, without retries, unless the connection's user may read the dataset.

    :param dataset: "clicks@3", or "clicks" for the latest version.
    :param path: a file, folder or glob within it.
    """

    template_fields: Sequence[str] = ("dataset", "path")

    def __init__(self, *, dataset: str | XComArg, path: str = "", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        intervals.check_fields(path)
        self.dataset: Any = dataset
        self.path = path

    def execute(self, context: Context) -> str:
        with no_retry_on_bad_input():
            client = StarloomHook(self.conn_id).get_conn()
            location = f"dataset://{self.dataset.removeprefix('dataset://')}/{self.path}"
            snapshot = client.pin([self.locate(location, context)])
            self.log.info("Pinned %s as snapshot %s.", min(client.snapshot(snapshot).datasets), snapshot)
        return snapshot


class PublishOperator(StarloomOperator):
    """Publish a version if its metrics pass, and emit an event on the model's asset.

    A version that does not pass fails the task, without retries.

    :param name: the model's name, which names the asset when the DAG is parsed.
    :param model: the version, such as "news-ctr@3".
    :param publish_if: conditions such as `{"auc": ">= 0.7"}`.
    :param evaluation: an evaluation job whose metrics are judged, in place of training's own.
    """

    template_fields: Sequence[str] = ("model", "evaluation")
    operator_extra_links = (ModelLink(),)

    def __init__(
        self,
        *,
        name: str,
        model: str | XComArg,
        publish_if: Mapping[str, str] | None = None,
        evaluation: int | XComArg | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(outlets=[model_asset(name), *kwargs.pop("outlets", [])], **kwargs)
        self.name, self.publish_if = name, dict(publish_if or {})
        self.model: Any = model
        self.evaluation: Any = evaluation
        Gate(self.publish_if)

    def execute(self, context: Context) -> str:
        if self.model.partition("@")[0] != self.name:
            raise AirflowFailException(f'{self.model} is not a version of "{self.name}".')
        with no_retry_on_bad_input():
            version = (client := StarloomHook(self.conn_id).get_conn()).version(self.model)
            self.link_to(version.space, version.job, version.model)
            if not forms.answers(context, self.form).get("publish", True):
                raise AirflowSkipException(f"This run was asked not to publish {version.model}.")
            verdict = client.publish(self.model, self.publish_if, self.evaluation)
        if verdict.objections:
            raise gate_failure(verdict.version, "; ".join(verdict.objections))
        announce(self, verdict.version, verdict.metrics, context)
        return verdict.version.model


def gate_failure(version: VersionView, objections: str) -> AirflowFailException:
    return AirflowFailException(f"{version.model} does not pass its gate: {objections}.")


def announce(task: StarloomOperator, version: VersionView, metrics: Metrics, context: Context) -> None:
    """The task must have the model's asset as an outlet."""
    task.log.info(
        "Published %s%s.", version.model, "" if version.served else ", but another version is served"
    )
    event = context["outlet_events"][model_asset(version.spec.name)]
    event.extra = {"model": version.model, "metrics": dict(metrics), "served": version.served}
