"""One worker's part of a feed model in training: its state, and one step. Files and streams share it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from starloom.errors import DivergedError
from starloom.feed.batch import Batch, Batcher
from starloom.feed.decoding import WEIGHTS
from starloom.feed.eviction import evict
from starloom.feed.growth import grow
from starloom.feed.layout import DENSE, OPTIMIZER, SCALER
from starloom.feed.network import build_replica
from starloom.feed.scaling import Scaler
from starloom.feed.scorer import Scorer
from starloom.feed.shards import Shards
from starloom.jit import Array
from starloom.spec.job import Spec
from starloom.storage.checkpoints import Checkpoint, Piece
from starloom.training import drift, noise
from starloom.training.checkpointer import Pieces
from starloom.training.communicator import Communicator
from starloom.training.descent import Descent
from starloom.training.replica import padded
from starloom.training.reporter import Reporter
from starloom.training.schedules import Rate


class Step(NamedTuple):
    number: int
    #: What the summed loss is divided by.
    total_rows: int
    rate: Rate
    #: This worker's rows are filled up to this many, with rows that weigh nothing.
    padded_rows: int = 0
    #: Whether the rows' logits are wanted as the model would have predicted them beforehand.
    previews: bool = False


class Stepped(NamedTuple):
    loss: float
    votes: Array
    logits: Array | None


class Trainee:
    def __init__(self, spec: Spec, team: Communicator, reporter: Reporter) -> None:
        self._spec, self._team, self._reporter = spec, team, reporter

    @property
    def descent(self) -> Descent:
        return self._replica.descent

    def load(self, checkpoint: Checkpoint) -> None:
        """Take the state of a checkpoint of this very spec."""
        self._build()
        self._replica.load(checkpoint.state(DENSE, OPTIMIZER))
        self._scaler = Scaler.from_state(checkpoint.state(SCALER))
        self._shards.load(checkpoint)

    def begin(self, parent: Checkpoint | None, parent_spec: Spec | None, sample: Callable[[], Array]) -> None:
        """Start from nothing, or from a parent that may have fewer features.

        `sample` gives the same rows of numbers on every worker. It is called only if some are new.
        """
        spec, before = self._spec, parent_spec or self._spec
        if parent and len(before.features.all) == len(spec.features.all):
            self.load(parent)
            return
        self._build()
        names = [feature.name for feature in spec.features.numeric]
        known = [names.index(feature.name) for feature in before.features.numeric] if parent else []
        self._scaler = Scaler.fit(sample() if len(known) < len(names) else np.empty((0, len(names))))
        if parent:
            self._scaler = Scaler.from_state(parent.state(SCALER)).extended(self._scaler, known)
            self._shards.load(parent)
            fresh = self._replica.weights() | self.descent.optimizer_state()
            state, afresh = grow(parent.state(DENSE, OPTIMIZER), fresh, before, spec)
            self._replica.load(state)
            lost = f" These weights start afresh: {', '.join(afresh)}." if afresh else ""
            self._reporter.say(f"Features were added, and the parent's rows are kept.{lost}")

    def freeze(self, since: int) -> Pieces:
        if self._team.rank:
            return self._shards.freeze(since)
        return self._shards.freeze(
            since,
            Piece(DENSE, self._replica.weights()),
            Piece(OPTIMIZER, self.descent.optimizer_state()),
            Piece(SCALER, self._scaler.state()),
        )

    def batcher(self) -> Batcher:
        return Batcher(self._spec, self._scaler, self._team.rank, self._team.size)

    def scorer(self) -> Scorer:
        return Scorer(self._spec, self._replica, self._shards, self._scaler, self._team, self._reporter)

    def step(
        self, batch: Batch, following: Batch | None, step: Step, votes: Array, origin: Callable[[], str]
    ) -> Stepped:
        """`votes` come back summed over the workers. `origin` says where the rows are from."""
        vectors = self._shards.pull(batch, step.number)
        of_inputs, update, logits, difference = self._gradients(batch, vectors, step)
        tallies = np.append(votes, [difference, batch.size, sum(rows.bytes for rows in self._shards.stores)])
        update, tallies = self._shards.push(
            batch, batch.key_gradients(of_inputs), following, [update, tallies]
        )
        difference, count, held_bytes = tallies[-3:]
        if np.isfinite(update).all():
            self._shards.update(step.number, step.rate.rows)
        elif not (self.descent.may_skip and np.isfinite(update[-1])):
            raise _diverged(step.number, float(update[-1]), origin())
        with self._reporter.timing("dense"):
            self._replica.apply(update, step.rate.dense)
        if self.descent.noise.is_due(step.number):
            scale = (step.total_rows / count) ** 2  # a stream's step may not be full
            self.descent.noise.observe(count, scale * difference, scale * self._replica.squared_norm(update))
        if step.number % drift.EVERY_STEPS == 0:
            drift.check_replicas(self._team, self.descent.model.weights, step.number)
        evict(self._shards.stores, self._spec.embeddings, step.number, held_bytes, self._team)
        for rows in self._shards.stores:
            self._reporter.seconds["checkpoints"] += rows.stalled
            rows.stalled = 0.0
        return Stepped(float(update[-1]), tallies[:-3], logits)

    def _gradients(
        self, batch: Batch, vectors: dict[int, Array], step: Step
    ) -> tuple[dict[str, Array], Array, Array | None, float]:
        """Last is what this worker adds to the measurement of noise."""
        replica, size, difference = self._replica, batch.size, 0.0
        if not size:
            return {}, replica.no_update(), None, difference
        inputs, targets = batch.inputs(vectors), batch.targets
        if step.padded_rows > size:
            inputs, targets = padded(inputs, step.padded_rows), padded(targets, step.padded_rows)
            targets[WEIGHTS][size:] = 0
        with self._reporter.timing("dense"):
            of_inputs, update, logits = replica.gradients(
                inputs, targets, (size, step.total_rows), step.number, self._team.rank
            )
            if step.previews and not self.descent.predicts_as_it_trains:
                logits = replica.predict(inputs)
            if self.descent.noise.is_due(step.number):
                signed = {**targets, WEIGHTS: targets[WEIGHTS] * noise.signs(len(targets[WEIGHTS]))}
                probe = replica.gradients(inputs, signed, (0, step.total_rows), step.number, self._team.rank)
                difference = replica.squared_norm(probe[1])
        return {name: array[:size] for name, array in of_inputs.items()}, update, logits[:size], difference

    def _build(self) -> None:
        self._shards = Shards(self._spec, self._team, self._reporter, training=True)
        self._replica = build_replica(self._spec)


def _diverged(step: int, loss: float, origin: str) -> DivergedError:
    what = (
        "A gradient is not finite" if np.isfinite(loss) else f"The loss is {str(loss).replace('nan', 'NaN')}"
    )
    return DivergedError(
        f"{what} at step {step}, on rows from {origin}. Lower training.learning_rate, "
        "or look there for extreme labels or weights."
    )
