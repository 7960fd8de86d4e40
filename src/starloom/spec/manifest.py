"""The stored form of a checkpoint. docs/checkpoints.md describes it."""

from starloom.spec.gate import Metrics
from starloom.spec.schema import Record
from starloom.spec.stream import Offsets

FORMAT = 2


class Layer(Record):
    """Where a manifest is, and what it must hash to."""

    url: str
    sha256: str
    #: Of a compacted checkpoint: the identity of the delta whose state it holds whole.
    stands_for: str | None = None

    @property
    def identity(self) -> str:
        """Names the state, in whichever form it is stored."""
        return self.stands_for or self.sha256


class CheckpointRef(Layer):
    #: If it is a delta: a whole checkpoint, and the deltas between the two, oldest first.
    beneath: list[Layer] = []

    @property
    def layers(self) -> list[Layer]:
        return [*self.beneath, Layer(url=self.url, sha256=self.sha256, stands_for=self.stands_for)]

    @property
    def path(self) -> str:
        """Within its job's folder."""
        return "/".join(self.url.split("/")[-3:])

    def best(self, position: "Position") -> "CheckpointRef":
        """The checkpoint of the best epoch so far, given the position that this one holds."""
        best = position.best
        if best is None or best.path is None or best.sha256 is None:
            return self
        url = self.url.removesuffix(self.path) + best.path
        return CheckpointRef(url=url, sha256=best.sha256, beneath=self.beneath)


class Part(Record):
    """One safetensors file beside the manifest."""

    name: str
    size: int
    sha256: str
    #: What it is a part of, such as "dense" or one table.
    group: str
    #: The first and last key that it may hold. None for a part that every worker needs.
    keys: tuple[int, int] | None = None
    #: Of a table: rows whose recency is below this have been evicted, from the layers beneath too.
    floor: int = 0


class BestEpoch(Record):
    epoch: int
    score: float
    metrics: Metrics
    #: The checkpoint's place in its job's folder and its hash. Both None in that checkpoint itself.
    path: str | None = None
    sha256: str | None = None


class Position(Record):
    """How far a job has come, in terms that do not mention workers."""

    #: Steps taken by this job and its ancestors.
    step: int = 0
    #: Whole epochs done, and rows applied in the next one.
    epoch: int = 0
    offset: int = 0
    #: Summed over the rows applied in this epoch.
    loss: float = 0.0
    #: Of the last whole epoch.
    metrics: Metrics = {}
    best: BestEpoch | None = None
    stalled_epochs: int = 0
    rate_was_cut: bool = False
    finished: bool = False
    #: What other versions scored on this job's samples before it trained.
    preview: Metrics = {}
    #: Of a stream, whose `offset` counts all rows applied: where each partition goes on, and the
    #: records that were left out, by the spec's key that said so.
    offsets: Offsets = {}
    dropped: dict[str, int] = {}


class Manifest(Record):
    format: int = FORMAT
    #: Of a delta: the identity of the checkpoint that it changes.
    follows: str | None = None
    position: Position
    parts: list[Part]


def manifest_path(attempt: int, number: int) -> str:
    """Within the job's folder. Numbers run from 1, so the next is found without a listing."""
    return f"attempt-{attempt}/checkpoint-{number}/manifest.json"
