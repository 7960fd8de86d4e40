"""Operators that run a job, and wait for it without holding a worker slot."""

import uuid
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from airflow.sdk import Context, XComArg
from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowSkipException
from airflow.sdk.execution_time.context import NEVER_EXPIRE

from starloom.operators import forms, intervals
from starloom.operators.base import (
    Location,
    StarloomOperator,
    checked_location,
    no_retry_on_bad_input,
    settle_seconds,
)
from starloom.operators.hook import StarloomHook, client_for
from starloom.operators.links import JobLink, ModelLink, airflow_url
from starloom.operators.trigger import JobTrigger
from starloom.spec.api import JobRequest, JobView, TaskOwner
from starloom.spec.code import bundle
from starloom.spec.kinds import AnySpec
from starloom.spec.loading import LoadedSpec, SpecSource, load_trainable
from starloom.spec.resources import Resources
from starloom.spec.schema import validate
from starloom.spec.work import Evaluate, Export, Stage, Work, training_of


class JobOperator(StarloomOperator):
    """One task, one job: a retry reattaches to it, and only clearing the task starts another.

    The task returns the job's summary, and each key of that is an XCom, such as `output["model"]`.
    """

    operator_extra_links = (JobLink(), ModelLink())
    resources_wanted: Resources | None = None
    code: dict[str, str] | None = None

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"multiple_outputs": True, **kwargs})

    def work(self, context: Context) -> Work:
        raise NotImplementedError

    def execute(self, context: Context) -> dict[str, object]:
        with no_retry_on_bad_input():
            work = self.work(context)
        return self.run(work, context)

    def run(self, work: Work, context: Context) -> dict[str, object]:
        owner = _owner(context)
        with no_retry_on_bad_input():
            connection = StarloomHook(self.conn_id).find_connection()
            request = JobRequest(
                key=f"{_instance_id(context)}-{owner.max_tries}",
                work=work,
                owner=owner,
                resources=self.resources_wanted,
                code=self.code or {},
                access=self.access(),
                # Airflow does not enforce this on a deferred task, so the server does.
                deadline=datetime.now(UTC) + self.execution_timeout if self.execution_timeout else None,
            )
            job = client_for(connection).submit(request)
        self.log.info("Job %d is %s.", job.id, job.state)
        self.link_to(job.space, job.id, job.subject)
        if job.is_active:
            self.warn_if_unwatched(job, "this one was marked failed")
            trigger = JobTrigger(job.id, job.key, self.conn_id if connection else None, settle_seconds())
            self.defer(trigger=trigger, method_name="execute_complete")
        return self.conclude(job, context)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, object]:
        if "error" in event:
            raise AirflowException(event["error"])
        if "adopted" in event:
            raise AirflowSkipException(
                f"Job {event['adopted']} goes on without this task: follow it with `starloom jobs`. It waits "
                "for an earlier run, which Airflow cannot start until this one makes room."
            )
        job = JobView.model_validate_json(event["job"])
        self.link_to(job.space, job.id, job.subject)
        return self.conclude(job, context)

    def conclude(self, job: JobView, context: Context) -> dict[str, object]:
        if job.failure:
            kind = AirflowException if job.failure.is_transient else AirflowFailException
            raise kind(job.why_ended)
        self.log.info("Job %d succeeded: %s", job.id, job.summary())
        return job.summary()


def _owner(context: Context) -> TaskOwner:
    instance = context["ti"]
    return TaskOwner(
        airflow=airflow_url(),
        dag_id=instance.dag_id,
        run_id=instance.run_id,
        task_id=instance.task_id,
        map_index=-1 if instance.map_index is None else instance.map_index,
        try_number=instance.try_number,
        max_tries=instance.max_tries,
    )


def _instance_id(context: Context) -> str:
    """Outlasts retries and clears, but not a run that is deleted and made again under its old name."""
    store = context["task_state_store"]
    if (known := store.get("starloom_instance")) is None:
        store.set("starloom_instance", known := uuid.uuid4().hex, retention=NEVER_EXPIRE)
    return str(known)


class TrainOperator(JobOperator):
    """Train a new version of a feed or supervised model. The spec is checked when the DAG is parsed.

    :param spec: a YAML file, relative to the DAG's file, or a mapping.
    :param samples: a snapshot's id, from `PinSamplesOperator`. So is `validation`.
    """

    template_fields: Sequence[str] = ("samples", "validation")

    def __init__(
        self,
        *,
        spec: SpecSource | LoadedSpec[AnySpec],
        samples: str | XComArg,
        validation: str | XComArg | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        loaded = load_trainable(spec, self.folder)
        loaded.spec.check_validation(validation is not None)
        loaded.spec.training.check_makes_version()
        self.spec, self.code = loaded.spec, bundle(loaded)
        self.samples: Any = samples
        self.validation: Any = validation

    def work(self, context: Context) -> Work:
        spec = forms.applied(self.spec, forms.answers(context, self.form))
        return training_of(spec, self.samples, self.validation, intervals.interval_of(context)[1])


class StageOperator(JobOperator):
    """Convert a snapshot to Parquet that holds what a spec reads. Its `snapshot` is for `TrainOperator`.

    :param samples: a snapshot's id. Without it, the topic of the spec's `stream` is copied.
    :param offsets: of that topic, as `{partition: (start, stop)}`. By default all that it holds.
    :param destination: gets a new folder for each job. Starloom never deletes it.
    """

    template_fields: Sequence[str] = ("samples", "offsets", "destination")

    def __init__(
        self,
        *,
        spec: SpecSource | LoadedSpec[AnySpec],
        destination: Location | XComArg,
        samples: str | XComArg | None = None,
        offsets: Mapping[int, tuple[int, int]] | XComArg | None = None,
        workers: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.spec = self.load(spec).spec
        self.samples: Any = samples
        self.offsets: Any = offsets
        self.destination = checked_location(destination)
        self.resources_wanted = Resources(workers=workers)

    def work(self, context: Context) -> Work:
        given = {"spec": self.spec, "samples": self.samples, "offsets": self.offsets}
        return validate(Stage, given | {"destination": self.locate(self.destination, context)}, self.task_id)


class EvaluateOperator(JobOperator):
    """Load a version from its store and measure it on a snapshot."""

    template_fields: Sequence[str] = ("model", "samples")

    def __init__(
        self, *, model: str | XComArg, samples: str | XComArg, workers: int = 1, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.model: Any = model
        self.samples: Any = samples
        self.resources_wanted = Resources(workers=workers)

    def work(self, context: Context) -> Work:
        return Evaluate(model=self.model, samples=self.samples)


class ExportCheckpointOperator(JobOperator):
    """Copy a version's checkpoint to `destination/NAME/NUMBER`, checking every hash.

    :param portable: for use without Starloom, write a SavedModel and Parquet tables, or a .keras file.
    """

    template_fields: Sequence[str] = ("model", "destination")

    def __init__(
        self, *, model: str | XComArg, destination: Location | XComArg, portable: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.portable = portable
        self.model: Any = model
        self.destination = checked_location(destination)

    def work(self, context: Context) -> Work:
        return Export(
            model=self.model,
            destination=self.locate(self.destination, context),
            layout="portable" if self.portable else "checkpoint",
        )
