"""Operators that keep a stream job alive. The job belongs to the DAG, and each run looks after it."""

import uuid
from collections.abc import Mapping
from typing import Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException

from starloom.client import Client
from starloom.operators import forms
from starloom.operators.base import StarloomOperator, no_retry_on_bad_input
from starloom.operators.hook import StarloomHook
from starloom.operators.links import JobLink, ModelLink, airflow_url
from starloom.spec.api import DagOwner, JobRequest, JobView
from starloom.spec.code import bundle
from starloom.spec.gate import Gate
from starloom.spec.kinds import AnySpec
from starloom.spec.loading import LoadedSpec, SpecSource, anchored
from starloom.spec.resources import Resources
from starloom.spec.schema import validate
from starloom.spec.work import PredictStream, Progress, Standing, TrainStream


class StreamOperator(StarloomOperator):
    """Start the job if there is none, replace it if anything about it has changed, and check on it.

    A run that fails does not stop the job. Pausing the DAG does.

    :param max_lag: fail the run when more records than this are waiting.
    """

    operator_extra_links = (JobLink(), ModelLink())
    work: Standing
    resources_wanted: Resources | None = None
    code: dict[str, str] | None = None

    def __init__(self, *, max_lag: int | None = None, **kwargs: Any) -> None:
        super().__init__(**{"multiple_outputs": True, **kwargs})
        self.max_lag = max_lag

    def execute(self, context: Context) -> dict[str, object]:
        asked = forms.answers(context, self.form)
        self.max_lag = asked.get("max_lag", self.max_lag)
        with no_retry_on_bad_input():
            client = StarloomHook(self.conn_id).get_conn()
            request = JobRequest(
                key=uuid.uuid4().hex,
                work=self.work,
                owner=DagOwner(airflow=airflow_url(), dag_id=self.dag_id, task_id=self.task_id),
                resources=self.resources_wanted,
                code=self.code or {},
                access=self.access(),
            )
            job = client.submit(request)
            if asked.get("restart") and job.key != request.key:
                client.cancel(job.id)
                job = client.submit(request)
        self.link_to(job.space, job.id, job.subject)
        self.warn_if_unwatched(job, "this DAG is paused")
        progress = job.progress or Progress(phase=job.state)
        self.log.info("Job %d is %s. %s", job.id, progress.phase, job.reason or "")
        report = progress.model_dump(include={"lag", "metrics", "dropped"})
        report |= {"job": job.id, "samples": progress.done, "model": progress.model or job.model}
        self.log.info("%s", report)
        if problems := [*_mishaps(client, job, is_new=job.key == request.key), *self.objections(progress)]:
            raise AirflowFailException(" ".join(problems))
        return report

    def objections(self, progress: Progress) -> list[str]:
        if self.max_lag is not None and (progress.lag or 0) > self.max_lag:
            return [f"{progress.lag:,} records are waiting, and max_lag is {self.max_lag:,}."]
        return []


def _mishaps(client: Client, job: JobView, *, is_new: bool) -> list[str]:
    if is_new and job.replaces and (before := client.job(job.replaces)).state == "failed":
        return [f"{before.why_ended} Job {job.id} goes on from its last checkpoint."]
    if job.progress and job.progress.trouble:
        return [job.progress.trouble]
    return []


class TrainStreamOperator(StreamOperator):
    """Train on the spec's `stream`.

    :param publish_if: conditions on the live metrics. While one fails, nothing is published and runs fail.
    """

    def __init__(
        self,
        *,
        spec: SpecSource | LoadedSpec[AnySpec],
        publish_if: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        loaded, self.publish_if = self.load(spec), dict(publish_if or {})
        self.work = validate(TrainStream, {"spec": loaded.spec, "gate": self.publish_if}, "spec")
        self.code = bundle(loaded)
        Gate(self.publish_if).check_metrics(loaded.spec)

    def objections(self, progress: Progress) -> list[str]:
        # Until enough rows have been scored, the metrics are not known, which is nobody's fault.
        failed = Gate(self.publish_if).objections(progress.metrics) if progress.metrics else []
        return [*super().objections(progress), *(f"Nothing is published: {reason}." for reason in failed)]


class PredictStreamOperator(StreamOperator):
    """Score the requests of one topic into another.

    :param model: a bare name follows what is served.
    :param requests: a topic, or a mapping with the keys of a `Subscription`.
    """

    def __init__(
        self, *, model: str, requests: str | Mapping[str, Any], scores: str, workers: int = 1, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        subscription = {"topic": requests} if isinstance(requests, str) else requests
        work = validate(
            PredictStream, {"model": model, "requests": subscription, "scores": scores}, self.task_id
        )
        self.work = work.model_copy(update={"requests": anchored(work.requests, self.folder)})
        self.resources_wanted = Resources(workers=workers)
