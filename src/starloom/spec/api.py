"""The bodies of the server's requests and answers."""

from datetime import datetime
from pathlib import PurePosixPath
from typing import Annotated, Generic, Literal, TypeVar

from pydantic import AfterValidator, Field, SecretStr
from typing_extensions import TypedDict

from starloom.spec.access import Access, Confidential
from starloom.spec.gate import Metrics
from starloom.spec.kinds import SomeSpec
from starloom.spec.lineage import Gap
from starloom.spec.people import Role
from starloom.spec.resources import Priority, Resources
from starloom.spec.schema import Moment, Record, Section
from starloom.spec.stream import Offsets
from starloom.spec.work import Failure, Progress, Result, TrainStream, Versioned, Work

T = TypeVar("T")

DEFAULT_SPACE = "default"
#: With an administrator's token: the user whom a request acts as, percent-encoded.
ACTING_HEADER = "Starloom-User"
MAX_PAGE, MAX_KEY = 1000, 200

JobState = Literal["queued", "starting", "running", "succeeded", "failed", "cancelled"]
STARTED_STATES = ("starting", "running")
ACTIVE_STATES = ("queued", *STARTED_STATES)


class Page(Record, Generic[T]):
    items: list[T]
    #: The `cursor` of the page after this one. None if this is the last.
    next: str | None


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
    map_index: int = Field(default=-1, ge=-1, lt=2**31)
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
    key: str = Field(min_length=1, max_length=MAX_KEY)
    work: Work
    owner: Owner
    #: By default the spec's for training, and one worker for the rest.
    resources: Resources | None = None
    code: dict[Annotated[str, AfterValidator(_check_bundle_path)], str] = {}
    access: Access = Access()
    deadline: Moment | None = None

    @property
    def resources_wanted(self) -> Resources:
        return self.resources or (
            self.work.spec.resources if isinstance(self.work, Versioned | TrainStream) else Resources()
        )


class JobFilter(TypedDict, total=False):
    """All that is given must hold."""

    #: In any of the caller's spaces.
    everywhere: bool
    active: bool
    state: JobState | None
    kind: str | None
    user: str | None
    #: The name of the model that it trains or uses, and of a dataset that it reads.
    model: str | None
    dataset: str | None
    #: Of the task that started it.
    airflow: str | None
    dag_id: str | None
    task_id: str | None
    run_id: str | None
    map_index: int | None


class AttemptView(Record):
    number: int
    started: datetime
    ended: datetime | None
    failure: Failure | None
    workers: int
    #: Empty if Kueue placed it.
    nodes: list[str]
    image: str | None
    transport: str | None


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
    #: Of its latest attempt or, before that, the most that it asks for.
    workers: int
    priority: Priority
    created: datetime
    ended: datetime | None
    attempts: list[AttemptView]
    progress: Progress | None
    result: Result | None
    failure: Failure | None
    #: The version that it made, or the latest of several.
    model: str | None
    #: The dataset versions that it reads.
    datasets: list[str] = []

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
        # Without a checkpoint, a command or a range test makes no version.
        model = self.model or (self.subject if "@" in self.subject or self.kind == "stage" else None)
        return {"job": self.id, "model": model, "attempts": len(self.attempts)} | fields


class LogPage(Record):
    lines: list[str]
    #: Where the next page starts.
    cursor: str


class VersionView(Record):
    #: Such as "news-ctr@3".
    model: str
    space: str
    job: int
    parent: str | None
    spec: SomeSpec
    #: That it was trained in, on Kubernetes.
    image: str | None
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

    @property
    def status(self) -> str:
        states = {
            "pinned": self.pinned,
            "served": self.served,
            "expired": self.checkpoint is None,
            "published": self.published,
            "refused": self.refusal,
        }
        return next((name for name, holds in states.items() if holds), "unpublished")


class ModelView(Record):
    name: str
    space: str
    #: Its latest version, and when that was made.
    latest: str
    updated: datetime
    served: str | None
    pinned: bool
    #: Of the served version.
    data_end: datetime | None
    metrics: Metrics
    #: How many intervals wait for a rebuild.
    stale: int


class PublishRequest(Section):
    gate: dict[str, str] = {}
    #: An evaluation job of this version, whose metrics are judged in place of training's.
    evaluation: int | None = Field(default=None, ge=0, lt=2**31)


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
    quotas: dict[str, int]


class NodeView(Record):
    name: str
    switch: str
    #: Its GPUs' type or, if it has none, what else it is counted in.
    kind: str
    capacity: float
    #: Held by high jobs, by low ones, and by pods that are not Starloom's.
    high: float
    low: float
    others: float
    #: Why it takes no jobs.
    closed: str | None


class UsageView(Record):
    space: str
    kind: str
    #: None where no space has a quota of this kind.
    quota: int | None
    high: float
    low: float
    waiting: float


class ClusterView(Record):
    nodes: list[NodeView]
    #: Of the caller's spaces.
    usage: list[UsageView]


class Health(TypedDict):
    version: str
    user: str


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
