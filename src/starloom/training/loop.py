"""The training loop: epochs, steps, checkpoints, early stopping and leaving on request."""

import math
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from starloom.errors import StoppedError
from starloom.jit import Array
from starloom.spec.gate import Metrics
from starloom.spec.manifest import BestEpoch, CheckpointRef, Position
from starloom.spec.recipe import Recipe
from starloom.spec.work import Result
from starloom.storage.checkpoints import Checkpoint
from starloom.training.checkpointer import Checkpointer, Pieces
from starloom.training.curves import Curves
from starloom.training.reporter import Reporter
from starloom.training.schedules import Rate, multiplier

#: What the learning rate is multiplied by when validation first stalls.
RATE_CUT = 0.1


class Learner(Protocol):
    """One worker's part of a model and its data."""

    @property
    def epoch_rows(self) -> int: ...

    @property
    def rate(self) -> float:
        """The Keras model's learning rate, before any multiplier."""

    def batches(self, epoch: int, offset: int) -> Iterator[tuple[int, Any]]:
        """The size of each remaining global batch, or of several at once, and this worker's slice."""

    def step(self, batch: Any, /, step: int, rate: Rate, votes: Array) -> tuple[float, Array]:
        """Train on a batch. Gives the mean loss, and `votes` summed over the workers."""

    def glance(self) -> Metrics:
        """Of this worker's latest batches, without a word to the others."""

    def validate(self) -> Metrics: ...

    def freeze(self, since: int) -> Pieces:
        """What has changed after a step, to be read by another thread while training goes on."""

    def load(self, checkpoint: Checkpoint) -> None:
        """Drop what is held and take the state of one of this job's checkpoints."""

    def begin(self, parent: Checkpoint | None) -> Metrics:
        """Drop what is held and start from a parent or from nothing. Gives what was measured beforehand."""


@dataclass
class Loop:
    learner: Learner
    training: Recipe
    checkpointer: Checkpointer
    reporter: Reporter
    _stop: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        self._curves = Curves(self.reporter.journal, self.learner.glance)

    def run(self, resume: list[CheckpointRef], parent: Checkpoint | None) -> Result:
        position, kept = self._begin(resume, parent)
        # Until here there was nothing to save, and SIGTERM ended the process at once.
        signal.signal(signal.SIGTERM, lambda *_: self._stop.set())
        while not position.finished:
            position = self._judge(self._train_epoch(position))
            is_best = position.best.epoch == position.epoch if position.best else position.finished
            if is_best:
                with self.reporter.timing("checkpoints"):
                    kept = self.checkpointer.save(position, self.learner.freeze)
                position = _pointing_at(position, kept)
        self.checkpointer.settle()
        best = position.best or position
        return Result(
            checkpoint=kept,
            epochs=best.epoch,
            samples=best.epoch * self.learner.epoch_rows,
            metrics=best.metrics | position.preview,
            samples_per_second=self._curves.per_second,
        )

    def _begin(
        self, resume: list[CheckpointRef], parent: Checkpoint | None
    ) -> tuple[Position, CheckpointRef | None]:
        with self.reporter.timing("loading"):
            if found := self.checkpointer.restore(resume, self.learner.load):
                position = found.manifest.position
                self.reporter.say(f"Resuming after step {position.step} from {found.ref.url}")
                kept = found.ref.best(position)
                return _pointing_at(position, kept), kept
        preview = self.learner.begin(parent)
        return Position(step=parent.manifest.position.step if parent else 0, preview=preview), None

    def _train_epoch(self, position: Position) -> Position:
        learner, checkpointer, reporter = self.learner, self.checkpointer, self.reporter
        phase = f"epoch {position.epoch + 1}/{self.training.epochs}"
        reporter.begin(phase, learner.epoch_rows, position.offset)
        self._curves.resume()
        for rows, batch in reporter.waiting("input", learner.batches(position.epoch, position.offset)):
            # Votes ride with the gradients, so that all workers act on them after the same step.
            votes = np.array([self._stop.is_set(), checkpointer.is_due(), checkpointer.is_busy()], float)
            loss, (stop, due, busy) = learner.step(
                batch, position.step + 1, self._rate(position, rows), votes
            )
            position = position.model_copy(
                update={
                    "step": position.step + math.ceil(rows / self.training.batch_size),
                    "offset": position.offset + rows,
                    "loss": position.loss + loss * rows,
                }
            )
            reporter.advance(position.offset, position.loss / position.offset)
            self._curves.step(position.step, rows, loss)
            with reporter.timing("checkpoints"):
                if stop:
                    checkpointer.save(position, learner.freeze)
                    raise StoppedError(f"Stopped on request after step {position.step}.")
                checkpointer.tend(position, learner.freeze, due=bool(due), busy=bool(busy))
        return position

    def _rate(self, position: Position, rows: int) -> Rate:
        training, cut = self.training, RATE_CUT if position.rate_was_cut else 1.0
        steps = math.ceil(self.learner.epoch_rows / training.batch_size)
        done = position.epoch * steps + position.offset // training.batch_size
        due = range(done, done + math.ceil(rows / training.batch_size))
        first, *later = (cut * multiplier(training, each, training.epochs * steps) for each in due)
        return Rate(cut, first, tuple(later))

    def _judge(self, position: Position) -> Position:
        """Close an epoch: validate, and decide whether to go on, cut the rate or stop."""
        self._curves.chart(position.step)
        metrics = self.learner.validate()
        if journal := self.reporter.journal:
            journal.note(position.step, {f"validation/{name}": value for name, value in metrics.items()})
        metrics |= {"train_loss": position.loss / position.offset}
        epoch = position.epoch + 1
        figures = ", ".join(f"{name} {value:.5f}" for name, value in metrics.items() if value is not None)
        self.reporter.say(f"Epoch {epoch}: {figures}")
        changes = {"epoch": epoch, "offset": 0, "loss": 0.0, "metrics": metrics}
        changes["finished"] = epoch == self.training.epochs
        if patience := self.training.patience:
            score = _score(metrics)
            if position.best is None or score > position.best.score:
                changes |= {"best": BestEpoch(epoch=epoch, score=score, metrics=metrics), "stalled_epochs": 0}
            elif position.stalled_epochs + 1 < patience:
                changes["stalled_epochs"] = position.stalled_epochs + 1
            elif not position.rate_was_cut:
                changes |= {"rate_was_cut": True, "stalled_epochs": 0}
                self.reporter.say(f"Validation has stalled: multiplying the learning rate by {RATE_CUT}.")
            else:
                changes["finished"] = True
                self.reporter.say(f"Validation has stalled again: keeping epoch {position.best.epoch}.")
        return position.model_copy(update=changes)


def _pointing_at(position: Position, kept: CheckpointRef) -> Position:
    """Later checkpoints name the best epoch's, so that it is kept and can be found."""
    if position.best is None:
        return position
    place = {"path": kept.path, "sha256": kept.sha256}
    return position.model_copy(update={"best": position.best.model_copy(update=place)})


def _score(metrics: Metrics) -> float:
    """Higher is better: the first label's AUC or, where it has none, its loss negated."""
    if (auc := metrics.get("auc")) is not None:
        return auc
    return -(metrics.get("logloss") or metrics.get("mse") or metrics.get("loss") or 0.0)
