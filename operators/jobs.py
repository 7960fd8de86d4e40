"""Operators that run a job, and wait for it without holding a worker slot."""

import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from airflow.sdk import Context, XComArg
from airflow.sdk.configuration import conf
from airflow.sdk.exceptions import AirflowException, AirflowFailException
from airflow.sdk.execution_time.context import NEVER_EXPIRE

from starloom.operators import intervals
from starloom.operators.base import (
    Location,
    StarloomOperator,
    checked_location,
    no_retry_on_bad_input,
    settle_seconds,
)
from starloom.operators.hook import StarloomHook, client_for
from starloom.operators.trigger import JobTrigger
from starloom.spec.api import JobRequest, JobView, TaskOwner
from starloom.spec.code import bundle
from starloom.spec.job import Resources
from starloom.spec.loading import LoadedSpec, SpecSource, load_spec
from starloom.spec.work import Evaluate, Export, Stage, Train, Work


class JobOperator(StarloomOperator):
    """One task, one job: a retry reattaches to it, and only clearing the task starts another.

    The task returns the job's summary, and each key of that is an XCom, such as `output["model"]`.
    """

    resources_wanted: Resources | None = None
    code: dict[str, str] | None = None

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"multiple_outputs": True, **kwargs})

    def work(self, context: Context) -> Work:
        raise NotImplementedError

    def execute(self, context: Context) -> dict[str, object]:
        owner = _owner(context)
        with no_retry_on_bad_input():
            connection = StarloomHook(self.conn_id).find_connection()
            client = client_for(connection)
            request = JobRequest(
                key=f"{_instance_id(context)}-{owner.max_tries}",
                work=self.work(context),
                owner=owner,
                resources=self.resources_wanted,
                code=self.code or {},
                access=self.access(),
                # Airflow does not enforce this on a deferred task, so the server does.
                deadline=datetime.now(UTC) + self.execution_timeout if self.execution_timeout else None,
            )
            job = client.submit(request)
        self.log.info("Job %d is %s.", job.id, job.state)
        if job.is_active:
            self._wait(job, self.conn_id if connection else None, owner)
        return self._conclude(job)

    def _wait(self, job: JobView, conn_id: str | None, owner: TaskOwner) -> None:
        if not job.owner_is_watched:
            self.log.warning(
                "The server cannot ask this Airflow about its tasks, so it may miss that this one was "
                "marked failed. To mend that, run: starloom server watch-airflow %s",
                owner.airflow,
            )
        self.defer(
            trigger=JobTrigger(job.id, job.key, conn_id, settle_seconds()), method_name="execute_complete"
        )

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, object]:
        if "error" in event:
            raise AirflowException(event["error"])
        return self._conclude(JobView.model_validate_json(event["job"]))

    def _conclude(self, job: JobView) -> dict[str, object]:
        if job.failure:
            kind = AirflowException if job.failure.is_transient else AirflowFailException
            raise kind(job.why_ended)
        self.log.info("Job %d succeeded: %s", job.id, job.summary())
        return job.summary()


def _owner(context: Context) -> TaskOwner:
    instance = context["ti"]
    return TaskOwner(
        airflow=(conf.get("api", "base_url", fallback="") or "http://localhost:8080").rstrip("/"),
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
    """Train a new version of a model. The spec is checked when the DAG is parsed.

    :param spec: a YAML file, relative to the DAG's file, or a mapping.
    :param samples: a snapshot's id, from `PinSamplesOperator`. So is `validation`.
    """

    template_fields: Sequence[str] = ("samples", "validation")

    def __init__(
        self,
        *,
        spec: SpecSource | LoadedSpec,
        samples: str | XComArg,
        validation: str | XComArg | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        loaded = spec if isinstance(spec, LoadedSpec) else load_spec(spec, self.folder)
        loaded.spec.check_validation(validation is not None)
        self.spec, self.code = loaded.spec, bundle(loaded)
        self.samples: Any = samples
        self.validation: Any = validation

    def work(self, context: Context) -> Work:
        data_end = intervals.interval_of(context)[1]
        return Train(spec=self.spec, samples=self.samples, validation=self.validation, data_end=data_end)


class StageOperator(JobOperator):
    """Convert a snapshot to Parquet that holds what a spec reads. Its `snapshot` is for `TrainOperator`.

    :param destination: gets a new folder for each job. Starloom never deletes it.
    """

    template_fields: Sequence[str] = ("samples", "destination")

    def __init__(
        self,
        *,
        spec: SpecSource | LoadedSpec,
        samples: str | XComArg,
        destination: Location | XComArg,
        workers: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.spec = (spec if isinstance(spec, LoadedSpec) else load_spec(spec, self.folder)).spec
        self.samples: Any = samples
        self.destination = checked_location(destination)
        self.resources_wanted = Resources(workers=workers)

    def work(self, context: Context) -> Work:
        return Stage(spec=self.spec, samples=self.samples, destination=self.locate(self.destination, context))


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
    """Copy a version's checkpoint to `destination/NAME/NUMBER`, checking every hash."""

    template_fields: Sequence[str] = ("model", "destination")

    def __init__(self, *, model: str | XComArg, destination: Location | XComArg, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.model: Any = model
        self.destination = checked_location(destination)

    def work(self, context: Context) -> Work:
        return Export(model=self.model, destination=self.locate(self.destination, context))
