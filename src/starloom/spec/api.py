"""The bodies of the server's requests and answers."""

from datetime import datetime
from pathlib import PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, SecretStr

from starloom.spec.access import Access, Confidential
from starloom.spec.gate import Metrics
from starloom.spec.job import Resources, Spec
from starloom.spec.people import Role
from starloom.spec.schema import Moment, Record, Section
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


Owner = Annotated[UserOwner | TaskOwner, Field(discriminator="kind")]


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
    #: Why it is waiting, or being stopped.
    reason: str | None
    workers: int
    created: datetime
    ended: datetime | None
    attempts: list[AttemptView]
    progress: Progress | None
    result: Result | None
    failure: Failure | None
    #: The version that it made.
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
        fields = result.model_dump(exclude={"checkpoint"}, exclude_none=True)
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
    train: str
    validation: str | None
    #: The dataset versions that it and its ancestors saw, such as "clicks@3".
    datasets: list[str]
    samples: int
    metrics: Metrics
    checkpoint: str
    created: datetime
    data_end: datetime | None
    published: datetime | None
    #: Why its gate refused it.
    refusal: str | None
    served: bool


class PublishRequest(Section):
    gate: dict[str, str] = {}
    #: An evaluation job of this version, whose metrics are judged in place of training's.
    evaluation: int | None = None


class Verdict(Record):
    version: VersionView
    metrics: Metrics
    #: Empty if the version passed.
    objections: list[str]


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
