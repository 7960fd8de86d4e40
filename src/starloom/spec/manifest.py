"""The stored form of a checkpoint. docs/checkpoints.md describes it."""

from starloom.spec.gate import Metrics
from starloom.spec.schema import Record

FORMAT = 1


class CheckpointRef(Record):
    """Where a manifest is, and what it must hash to."""

    url: str
    sha256: str

    @property
    def path(self) -> str:
        """Within its job's folder."""
        return "/".join(self.url.split("/")[-3:])

    def best(self, position: "Position") -> "CheckpointRef":
        """The checkpoint of the best epoch so far, given the position that this one holds."""
        best = position.best
        if best is None or best.path is None or best.sha256 is None:
            return self
        return CheckpointRef(url=self.url.removesuffix(self.path) + best.path, sha256=best.sha256)


class Part(Record):
    """One safetensors file beside the manifest."""

    name: str
    size: int
    sha256: str
    #: What it is a part of, such as "dense" or one table.
    group: str
    #: The first and last key that it may hold. None for a part that every worker needs.
    keys: tuple[int, int] | None = None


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


class Manifest(Record):
    format: int = FORMAT
    position: Position
    parts: list[Part]


def manifest_path(attempt: int, number: int) -> str:
    """Within the job's folder. Numbers run from 1, so the next is found without a listing."""
    return f"attempt-{attempt}/checkpoint-{number}/manifest.json"
