"""The bodies of the server's requests and answers."""

from datetime import datetime
from pathlib import PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, SecretStr

from starloom.spec.access import Access, Confidential
from starloom.spec.gate import Metrics
from starloom.spec.job import Resources, Spec
from starloom.spec.lineage import Gap
from starloom.spec.people import Role
from starloom.spec.schema import Moment, Record, Section
from starloom.spec.stream import Offsets
from starloom.spec.work import Failure, Progress, Result, Work

DEFAULT_SPACE = "default"

JobState = Literal["queued", "starting", "running", "succeeded", "failed", "cancelled"]
ACTIVE_STATES = ("queued", "starting", "running")


class UserOwner(Section):
    kind: Literal["user"] = "user"
    name: str

    def __str__(self) -> str:
        return self.name


class TaskOwner(Section):
    kind: Literal["task"] = "task"
    #: The base URL that tells this Airflow from others.
    airflow: str
    dag_id: str
    run_id: str
    task_id: str
    map_index: int = -1
    try_number: int
    #: Airflow raises this when a task is cleared, and leaves it alone on a retry.
    max_tries: int

    @property
    def instance(self) -> tuple[str, str, str, str, int]:
        return self.airflow, self.dag_id, self.run_id, self.task_id, self.map_index

    def __str__(self) -> str:
        return f"{self.dag_id}.{self.task_id} ({self.run_id})"


class DagOwner(Section):
    """A stream job outlives each run, and lasts until its DAG is paused."""

    kind: Literal["dag"] = "dag"
    airflow: str
    dag_id: str
    task_id: str

    def __str__(self) -> str:
        return f"{self.dag_id}.{self.task_id}"


Owner = Annotated[UserOwner | TaskOwner | DagOwner, Field(discriminator="kind")]


def _check_bundle_path(path: str) -> str:
    if path.startswith("/") or ".." in PurePosixPath(path).parts:
        raise ValueError("a path in a code bundle must stay inside the bundle.")
    return path


class JobRequest(Section):
    #: Submitting the same key again gives the same job.
    key: str = Field(min_length=1, max_length=200)
    work: Work
    owner: Owner
    #: By default the spec's for training, and one worker for the rest.
    resources: Resources | None = None
    code: dict[Annotated[str, AfterValidator(_check_bundle_path)], str] = {}
    access: Access = Access()
    deadline: Moment | None = None


class AttemptView(Record):
    number: int
    started: datetime
    ended: datetime | None
    failure: Failure | None


class JobView(Record):
    id: int
    key: str
    space: str
    #: Whose token started it, and whose grants it reads with.
    user: str
    kind: str
    #: The model that it trains, or the version that it uses.
    subject: str
    owner: Owner
    #: Whether the server can ask Airflow about the owning task.
    owner_is_watched: bool
    state: JobState
    #: Why it is waiting, being stopped, or not publishing.
    reason: str | None
    #: Set while it waits for a parent that nothing is making.
    gap: Gap | None = None
    #: Of a stream job: the one that it took over from.
    replaces: int | None = None
    workers: int
    created: datetime
    ended: datetime | None
    attempts: list[AttemptView]
    progress: Progress | None
    result: Result | None
    failure: Failure | None
    #: The version that it made, or the latest of several.
    model: str | None

    @property
    def is_active(self) -> bool:
        return self.state in ACTIVE_STATES

    @property
    def why_ended(self) -> str:
        """Why a job that did not succeed ended."""
        ending = "failed" if self.state == "failed" else "was stopped"
        return f"Job {self.id} {ending}: {self.failure.message if self.failure else ''}"

    def summary(self) -> dict[str, object]:
        """What a command prints and an operator returns when the job has succeeded."""
        result = self.result or Result()
        fields = result.model_dump(exclude={"checkpoint", "profile"}, exclude_none=True)
        return {"job": self.id, "model": self.model or self.subject, "attempts": len(self.attempts)} | fields


class LogPage(Record):
    lines: list[str]
    #: Where the next page starts.
    cursor: str


class VersionView(Record):
    #: Such as "news-ctr@3".
    model: str
    job: int
    parent: str | None
    spec: Spec
    #: Snapshot ids of what it was trained and validated on.
    train: str | None
    validation: str | None
    #: Of a stream: where each partition goes on after it.
    offsets: Offsets | None
    #: The dataset versions that it and its ancestors saw, such as "clicks@3".
    datasets: list[str]
    samples: int
    metrics: Metrics
    #: Its manifest. None once it has expired.
    checkpoint: str | None
    #: Rises while a stream adds to it.
    revision: int
    created: datetime
    data_start: datetime | None
    data_end: datetime | None
    published: datetime | None
    #: Why its gate refused it.
    refusal: str | None
    served: bool
    pinned: bool
    #: Of an interval's version. "stale" if one before it has changed, "replaced" if a rerun took its place.
    lineage: Literal["current", "stale", "replaced"] | None


class PublishRequest(Section):
    gate: dict[str, str] = {}
    #: An evaluation job of this version, whose metrics are judged in place of training's.
    evaluation: int | None = None


class Verdict(Record):
    version: VersionView
    metrics: Metrics
    #: Empty if the version passed.
    objections: list[str]


class PinRequest(Section):
    #: None serves the newest published version again.
    version: str | None = None


class RebuildRequest(Section):
    access: Access = Access()


class RollbackRequest(Section):
    #: The version that the caller saw served, so that a request that is repeated goes back only once.
    away_from: str


class StoreRequest(Section):
    url: str
    access: Access = Access()


class SpaceView(Record):
    name: str
    store: str
    members: dict[str, Role]


class AirflowLogin(Confidential):
    """How the server asks an Airflow about the tasks that own jobs."""

    url: str
    username: str
    password: SecretStr


class LocalServer(Confidential):
    """The file in which the server of a home tells clients how to reach it."""

    url: str
    token: SecretStr
    pid: int


class Problem(Record):
    """The body of every error answer."""

    error: str
    message: str
