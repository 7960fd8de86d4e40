"""The operator that trains one interval of a lineage."""

import time
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal, NoReturn

from airflow.sdk import Context, XComArg
from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowSkipException

from starloom.client import Client
from starloom.errors import DataError, SpecError
from starloom.operators import forms, intervals
from starloom.operators.base import Location, checked_locations, no_retry_on_bad_input, settle_seconds
from starloom.operators.catalog import announce, gate_failure, model_asset
from starloom.operators.hook import StarloomHook
from starloom.operators.jobs import JobOperator
from starloom.operators.sensors import PartitionTrigger, unfinished
from starloom.spec.api import JobView
from starloom.spec.code import bundle
from starloom.spec.data import Split
from starloom.spec.gate import check_interval_spec
from starloom.spec.job import Spec
from starloom.spec.kinds import AnySpec
from starloom.spec.lineage import Interval, moment
from starloom.spec.loading import LoadedSpec, SpecSource
from starloom.spec.schema import validate
from starloom.spec.work import Train
from starloom.storage.pinning import is_finished
from starloom.storage.store import MARKER
from starloom.storage.stores import COMMAND_PATIENCE, Stores

#: What a gate judges on when nothing else is held out.
_HELD_OUT = Split(share=0.05)

Policy = Literal["fail", "skip"]


class TrainIntervalOperator(JobOperator):
    """Wait for the run's partition, train a child of the version that ends where it begins, and publish it.

    It is one task, because each task costs Airflow more than a short job costs a warm worker.

    :param samples: locations that hold `{start:...}` or `{end:...}`. So are `validation`.
    :param publish_if: conditions such as `{"auc": ">= served - 0.002"}`, judged on held-out rows.
    :param inherit_refused: whether a child that fails them is still the next parent.
    :param base: the offline version to begin from. A bare name rebases whenever a newer one is served.
    :param base_end: when that version's data ends, if it was trained by hand.
    :param marker: the file that a finished partition has, or None.
    :param wait_for_partition: after this long, `if_missing` applies.
    :param if_broken: for a partition that fails the spec's `checks`.
    :param wait_for_parent: how long the job waits while nothing is training the interval that it needs.
    """

    template_fields: Sequence[str] = ("samples", "validation", "base")

    def __init__(
        self,
        *,
        spec: SpecSource | LoadedSpec[AnySpec],
        samples: Location | XComArg | Sequence[Location],
        validation: Location | XComArg | Sequence[Location] | None = None,
        publish_if: Mapping[str, str] | None = None,
        inherit_refused: bool = True,
        base: str | None = None,
        base_end: datetime | None = None,
        marker: str | None = MARKER,
        poke_interval: timedelta = timedelta(seconds=15),
        wait_for_partition: timedelta = timedelta(hours=6),
        if_missing: Policy = "fail",
        if_broken: Policy = "fail",
        wait_for_parent: timedelta = timedelta(days=1),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        loaded = self.load(spec)
        self.spec, self.code, self.publish_if = loaded.spec, bundle(loaded), dict(publish_if or {})
        self.outlets.append(model_asset(self.spec.name))
        if publish_if and not (validation or self.spec.data.split):
            self.spec = _with_split(self.spec)
        self.spec.check_validation(bool(validation))
        check_interval_spec(self.spec, self.publish_if, is_validated=bool(validation))
        self.samples: Any = checked_locations(samples)
        self.validation: Any = checked_locations(validation or [])
        if not isinstance(samples, XComArg) and "{" not in str(self.samples):
            raise SpecError(
                "samples: each run needs its own. Put the interval in the location, like dt={start:%Y-%m-%d}."
            )
        for name, policy in {"if_missing": if_missing, "if_broken": if_broken}.items():
            if policy not in ("fail", "skip"):
                raise SpecError(f'{name}: "{policy}" is neither "fail" nor "skip".')
        if base_end and not (base and "@" in base and base_end.tzinfo):
            raise SpecError(
                "base_end: this needs a time zone, and a `base` with its number, like news-ctr@3."
            )
        self.base, self.base_end, self.inherit_refused = base, base_end, inherit_refused
        self.marker, self.poke_interval = marker, poke_interval
        self.wait_for_partition, self.wait_for_parent = wait_for_partition, wait_for_parent
        self.if_missing, self.if_broken = if_missing, if_broken

    def execute(self, context: Context) -> dict[str, object]:
        with no_retry_on_bad_input():
            interval, client = self._interval(context), self._client()
            if interval.end <= (begins := client.lineages.begin(self.spec.name, interval)):
                raise AirflowSkipException(f"The lineage's base has seen the data up to {moment(begins)}.")
            given = [self.samples] if isinstance(self.samples, str) else self.samples
            if all(intervals.is_named_as_the_next(location, context) for location in given):
                self._skip(client, interval, "The next interval has the same location, and trains on it.")
            waiting = unfinished(self._places(context), Stores(self.access(), patience=0), self.marker)
        if waiting:
            self.log.info("Waiting for %s.", "; ".join(waiting.values()))
            until = time.time() + self.wait_for_partition.total_seconds()
            pause = self.poke_interval.total_seconds()
            trigger = PartitionTrigger(
                list(waiting), self.marker, self.store_conn_ids, pause, settle_seconds(), until
            )
            self.defer(trigger=trigger, method_name="execute_ready")
        return self._train(client, interval, context)

    def execute_ready(self, context: Context, event: dict[str, Any]) -> dict[str, object]:
        if "error" in event:
            raise AirflowFailException(event["error"])
        with no_retry_on_bad_input():
            interval, client, stores = (
                self._interval(context),
                self._client(),
                Stores(self.access(), COMMAND_PATIENCE),
            )
            # Asked again, and strictly: a store that is down is no reason to go without a partition.
            missing = [
                place for place in event["waiting"] if not is_finished(place, stores.at(place), self.marker)
            ]
            if missing:
                reason = (
                    f"After {self.wait_for_partition}, there is no {self.marker or 'sample'} in {missing[0]}."
                )
                if self.if_missing == "skip":
                    self._skip(client, interval, reason)
                raise AirflowException(f"{reason} {self._way_out(interval)}")
        return self._train(client, interval, context)

    def conclude(self, job: JobView, context: Context) -> dict[str, object]:
        if job.failure and job.failure.cause == "check":
            if self.if_broken == "skip":
                raise AirflowSkipException(job.why_ended)
            raise AirflowFailException(f"{job.why_ended} {self._way_out(self._interval(context))}")
        summary = super().conclude(job, context)
        version = self._client().version(str(job.model))
        if version.refusal:
            raise gate_failure(version, version.refusal)
        if version.lineage == "stale":
            self.log.warning("%s is stale. Run `starloom models rebuild %s`.", version.model, self.spec.name)
        announce(self, version, version.metrics, context)
        return summary | {"parent": version.parent}

    def _train(self, client: Client, interval: Interval, context: Context) -> dict[str, object]:
        with no_retry_on_bad_input():
            access, held_out = self.access(), self.locate_all(self.validation, context)
            try:
                samples = client.pin(self.locate_all(self.samples, context), access)
            except DataError as error:
                if self.if_broken == "skip":
                    self._skip(client, interval, str(error))
                raise DataError(f"{error} {self._way_out(interval)}") from None
            validation = client.pin(held_out, access) if held_out else None
            spec = forms.applied(self.spec, forms.answers(context, self.form))
        return self.run(Train(spec=spec, samples=samples, validation=validation, interval=interval), context)

    def _interval(self, context: Context) -> Interval:
        start, end = intervals.interval_of(context)
        fields = {
            "start": start,
            "end": end,
            "origin": intervals.first_start(context),
            "base": self.base,
            "base_end": self.base_end,
            "gate": self.publish_if,
            "inherit_refused": self.inherit_refused,
            "if_broken": self.if_broken,
            "patience": self.wait_for_parent.total_seconds(),
        }
        return validate(Interval, fields, "The run's data interval")

    def _places(self, context: Context) -> list[str]:
        return [*self.locate_all(self.samples, context), *self.locate_all(self.validation, context)]

    def _client(self) -> Client:
        return StarloomHook(self.conn_id).get_conn()

    def _skip(self, client: Client, interval: Interval, reason: str) -> NoReturn:
        link = client.lineages.skip(self.spec.name, interval.start, interval.end)
        raise AirflowSkipException(
            f"{reason} The lineage goes on {f'with {link.model}' if link.model else 'without it'}."
        )

    def _way_out(self, interval: Interval) -> str:
        start, end = interval.start.isoformat(), interval.end.isoformat()
        command = f"starloom models skip {self.spec.name} {start} {end}"
        return f"Later runs wait until you clear this task, or run `{command}`."


def _with_split(spec: Spec) -> Spec:
    return spec.model_copy(update={"data": spec.data.model_copy(update={"split": _HELD_OUT})})
