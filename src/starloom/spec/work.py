"""What a job is asked to do, what its workers are given, and what they report."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from starloom.spec.command import CommandSpec
from starloom.spec.data import Format
from starloom.spec.gate import Metrics
from starloom.spec.job import Spec
from starloom.spec.kinds import SomeSpec
from starloom.spec.lineage import Interval, Profile
from starloom.spec.manifest import CheckpointRef
from starloom.spec.release import Release
from starloom.spec.resources import Resources
from starloom.spec.schema import Moment, Record, Section
from starloom.spec.snapshot import Snapshot
from starloom.spec.stream import OffsetRange, Offsets, Stream, Subscription, Topic
from starloom.spec.supervised import SupervisedSpec

#: How long workers have to save their place after being asked to stop.
STOP_GRACE_SECONDS = 30.0


class Train(Section):
    kind: Literal["train"] = "train"
    spec: Spec
    #: Snapshot ids, here and below.
    samples: str
    validation: str | None = None
    #: When the period that the samples cover ends. It decides which version is served.
    data_end: Moment | None = None
    #: Makes the job a step of its model's lineage, which then decides its parent.
    interval: Interval | None = None


class TrainSupervised(Section):
    kind: Literal["train_supervised"] = "train_supervised"
    spec: SupervisedSpec
    samples: str
    validation: str | None = None
    data_end: Moment | None = None


class Run(Section):
    """Run a command on each worker. The last thing that it saves becomes a version."""

    kind: Literal["run"] = "run"
    spec: CommandSpec
    #: The snapshot of each of the spec's inputs.
    inputs: dict[str, str] = {}
    data_end: Moment | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.inputs.keys() != self.spec.inputs.keys():
            raise ValueError("inputs: give one snapshot for each of the spec's inputs.")
        return self


def training_of(
    spec: Spec | SupervisedSpec, samples: str, validation: str | None, data_end: datetime | None = None
) -> Train | TrainSupervised:
    if isinstance(spec, Spec):
        return Train(spec=spec, samples=samples, validation=validation, data_end=data_end)
    return TrainSupervised(spec=spec, samples=samples, validation=validation, data_end=data_end)


class TrainStream(Section):
    """Train on the spec's `stream` until stopped, going on from where the model's last stream job ended."""

    kind: Literal["train_stream"] = "train_stream"
    spec: Spec
    #: Judged on the live metrics, before each revision is published.
    gate: dict[str, str] = {}

    @property
    def stream(self) -> Stream:
        assert self.spec.stream
        return self.spec.stream

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.spec.stream is None:
            raise ValueError("stream: say which topic to train on, such as `stream: {topic: clicks}`.")
        self.spec.training.check_endless()
        return self


class PredictStream(Section):
    """Score the requests in one topic into another, until stopped."""

    kind: Literal["predict_stream"] = "predict_stream"
    #: A bare name follows what is published.
    model: str
    requests: Subscription
    scores: Topic

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scores == self.requests.topic:
            raise ValueError("scores: this is the topic of the requests. Name another.")
        return self


class Compact(Section):
    """Write a checkpoint and its deltas as one. Only the server asks for this."""

    kind: Literal["compact"] = "compact"
    spec: Spec
    #: Its id in the catalog.
    checkpoint: int


class Evaluate(Section):
    kind: Literal["evaluate"] = "evaluate"
    model: str
    samples: str
    #: In place of the version's `data.format`, here and below.
    format: Format | None = None


class Predict(Section):
    kind: Literal["predict"] = "predict"
    model: str
    samples: str
    output: str
    keep: list[str] = []
    format: Format | None = None


def score_columns(spec: Spec) -> list[str]:
    """What a prediction's output calls each label's score."""
    return ["score", *(f"score_{label}" for label in spec.data.label[1:])]


class Export(Section):
    kind: Literal["export"] = "export"
    model: str
    destination: str
    #: "portable" is for use without Starloom: a SavedModel and Parquet tables, or a .keras file.
    layout: Literal["checkpoint", "portable"] = "checkpoint"


class Stage(Section):
    """Convert samples to Parquet that holds what a spec reads."""

    kind: Literal["stage"] = "stage"
    spec: Spec
    #: None for the spec's `stream`.
    samples: str | None = None
    #: Of the stream, by partition. By default all that the topic holds.
    offsets: dict[int, OffsetRange] | None = None
    destination: str

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.samples is None and self.spec.stream is None:
            raise ValueError("say what to stage: give samples, or give the spec a `stream`.")
        if self.samples is not None and self.offsets is not None:
            raise ValueError("offsets: these are for the spec's `stream`, and samples were given too.")
        return self


Work = Annotated[
    Train
    | TrainSupervised
    | Run
    | TrainStream
    | Evaluate
    | Predict
    | PredictStream
    | Export
    | Stage
    | Compact,
    Field(discriminator="kind"),
]
#: The kinds that bring a spec of their own. The others use a version's.
OwnSpec = Train | TrainSupervised | Run | TrainStream | Stage | Compact
#: The kinds whose last checkpoint becomes a version.
Versioned = Train | TrainSupervised | Run
#: The kinds that write checkpoints.
Checkpointed = Versioned | TrainStream | Compact
#: The kinds that never end by themselves.
Standing = TrainStream | PredictStream


def snapshot_ids(work: Work) -> list[str]:
    if isinstance(work, Run):
        return list(work.inputs.values())
    found = (getattr(work, "samples", None), getattr(work, "validation", None))
    return [id_ for id_ in found if id_]


def subscription_of(work: Work) -> Subscription | None:
    if isinstance(work, TrainStream) or (isinstance(work, Stage) and work.samples is None):
        return work.spec.stream
    return work.requests if isinstance(work, PredictStream) else None


def outputs_of(work: Work) -> list[str]:
    """The user's locations that a job writes to."""
    subscription = subscription_of(work)
    found = (
        getattr(work, "output", None),
        getattr(work, "destination", None),
        subscription and subscription.dead_letter_folder,
    )
    return [location for location in found if location]


class Assignment(Record):
    """All that an attempt's workers know. It holds no secret."""

    job: int
    attempt: int
    work: Work
    spec: SomeSpec
    resources: Resources
    code: dict[str, str] = {}
    snapshots: dict[str, Snapshot]
    #: The job's own folder in the store.
    folder: str
    #: The version that the job scores with, exports or continues from.
    base: CheckpointRef | None = None
    #: That version's spec, if the job has its own, which may have more features.
    base_spec: SomeSpec | None = None
    #: What is served, for a job that predicts with it or whose gate compares with it.
    served: Release | None = None
    #: Of a lineage: the partitions before this one, the latest first.
    recent: list[Profile] = []
    #: Of a stream: where the job before it ended, and the consumer group if the user named none.
    offsets: Offsets = {}
    group: str = ""
    #: What earlier attempts left, newest first.
    resume: list[CheckpointRef] = []


class Progress(Record):
    """Rank 0's latest word."""

    phase: str
    done: int = 0
    total: int = 0
    samples_per_second: float | None = None
    loss: float | None = None
    #: How many manifests this attempt has written.
    checkpoints: int = 0
    #: Where its time has gone, as in a result.
    seconds: dict[str, float] = {}
    shares: dict[str, float] = {}
    #: Of a stream: records not yet read, live metrics, what was left out, and the version that scores.
    lag: int | None = None
    metrics: Metrics = {}
    dropped: dict[str, int] = {}
    model: str | None = None
    #: Why Kafka cannot be asked, if it cannot.
    trouble: str | None = None
    #: What the workers exchange through, if there are several.
    transport: str | None = None


class Result(Record):
    samples: int = 0
    metrics: Metrics = {}
    #: Of training: the checkpoint that becomes the version, and the epochs that it saw.
    checkpoint: CheckpointRef | None = None
    epochs: int | None = None
    #: Of this attempt's steps after the first, which compiles the model.
    samples_per_second: float | None = None
    #: Where this attempt's time went, in seconds.
    seconds: dict[str, float] = {}
    #: The shares of its working time in input, compute, communication and checkpoints.
    shares: dict[str, float] = {}
    #: Of a function: what it returned on rank 0.
    value: JsonValue = None
    #: Rows that were left out, by the spec's key that said so.
    dropped: dict[str, int] = {}
    #: Of predicting, exporting and staging: what was written.
    output: str | None = None
    #: Of staging: the files, which the catalog keeps as a snapshot and replaces with its id.
    snapshot: Snapshot | str | None = None
    profile: Profile | None = None
    #: Of reading a topic: where each partition goes on.
    offsets: Offsets | None = None


Cause = Literal[
    "input",  # the spec, the data or a stored version is wrong, or the loss diverged
    "check",  # a partition is too unlike recent ones
    "error",  # an unexpected exception, often in the user's own model
    "stall",  # no worker made progress
    "crash",  # a worker was killed, or a store stopped answering
    "stopped",  # the workers were asked to leave, and did
    "timeout",  # the job's deadline passed
    "cancel",  # a user cancelled the job, or its owner is gone
    "preempted",  # the planner, Kueue, kube-scheduler or a drain had it leave
    "eviction",  # a node evicted a pod, for lack of memory or disk
    "node",  # a pod's node was lost
    "memory",  # a pod went over its limit
    "image",  # a pod's image cannot be pulled or run
]


class Failure(Record):
    """Why an attempt or a job ended without a result."""

    cause: Cause
    message: str

    @property
    def is_transient(self) -> bool:
        """Whether the same job might succeed if it went on from its last checkpoint."""
        return self.cause in ("stall", "timeout") or self.is_free or self.is_mishap

    @property
    def is_free(self) -> bool:
        """Whether the job queues again, however often this happens."""
        return self.cause in ("stopped", "preempted", "node")

    @property
    def is_mishap(self) -> bool:
        """Whether it queues again at the cost of a restart. A job can bring an eviction on itself."""
        return self.cause in ("crash", "eviction")


class Outcome(Record):
    """How an attempt ended: with exactly one of these."""

    result: Result | None = None
    failure: Failure | None = None


class Ending(Record):
    """How one worker ended, or why a launcher ended its workers."""

    outcome: Outcome
    at: float
    #: The worker died without a word.
    is_silent: bool = False
    #: It is a command's result, which holds only if all the other workers end well too.
    awaits_others: bool = False
