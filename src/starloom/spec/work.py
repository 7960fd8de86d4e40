"""What a job is asked to do, what its workers are given, and what they report."""

from typing import Annotated, Literal

from pydantic import Field

from starloom.spec.data import Format
from starloom.spec.gate import Metrics
from starloom.spec.job import Resources, Spec
from starloom.spec.manifest import CheckpointRef
from starloom.spec.schema import Moment, Record, Section
from starloom.spec.snapshot import Snapshot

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


class Stage(Section):
    """Convert samples to Parquet that holds what a spec reads."""

    kind: Literal["stage"] = "stage"
    spec: Spec
    samples: str
    destination: str


Work = Annotated[Train | Evaluate | Predict | Export | Stage, Field(discriminator="kind")]


def snapshot_ids(work: Work) -> list[str]:
    found = (getattr(work, "samples", None), getattr(work, "validation", None))
    return [id_ for id_ in found if id_]


def output_of(work: Work) -> str | None:
    """The user's location that a job writes to."""
    return getattr(work, "output", None) or getattr(work, "destination", None)


class Assignment(Record):
    """All that an attempt's workers know. It holds no secret."""

    job: int
    attempt: int
    work: Work
    spec: Spec
    resources: Resources
    code: dict[str, str] = {}
    snapshots: dict[str, Snapshot]
    #: The job's own folder in the store.
    folder: str
    #: The version that the job scores with, exports or continues from.
    base: CheckpointRef | None = None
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
    #: Rows that were left out, by the spec's key that said so.
    dropped: dict[str, int] = {}
    #: Of predicting, exporting and staging: what was written.
    output: str | None = None
    #: Of staging: the files, which the catalog keeps as a snapshot and replaces with its id.
    snapshot: Snapshot | str | None = None


class Failure(Record):
    """Why an attempt or a job ended without a result."""

    #: input:   the spec, the data or a stored version is wrong, or the loss diverged
    #: error:   an unexpected exception, often in the user's own model
    #: stall:   no worker made progress
    #: crash:   a worker was killed, or a store stopped answering
    #: stopped: the workers were asked to leave, and did
    #: timeout: the job's deadline passed
    #: cancel:  a user cancelled the job, or its owner is gone
    cause: Literal["input", "error", "stall", "crash", "stopped", "timeout", "cancel"]
    message: str

    @property
    def is_transient(self) -> bool:
        """Whether the same job might succeed if it went on from its last checkpoint."""
        return self.cause in ("stall", "crash", "stopped", "timeout")


class Outcome(Record):
    """How an attempt ended: with exactly one of these."""

    result: Result | None = None
    failure: Failure | None = None
