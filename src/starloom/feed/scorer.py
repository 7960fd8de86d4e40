"""Scoring rows with a model, which never changes it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from starloom.errors import DivergedError
from starloom.feed.batch import Batch, Batcher
from starloom.feed.decoding import LABELS, USERS, WEIGHTS, Decoder
from starloom.feed.layout import DENSE, SCALER
from starloom.feed.metrics import correction_of, measure
from starloom.feed.network import build_model
from starloom.feed.scaling import Scaler
from starloom.feed.shards import Shards
from starloom.jit import Array
from starloom.spec.gate import Metrics
from starloom.spec.job import Spec
from starloom.storage.checkpoints import Checkpoint
from starloom.training.communicator import Communicator
from starloom.training.order import Order
from starloom.training.reader import Reader
from starloom.training.replica import Replica, padded
from starloom.training.reporter import Reporter
from starloom.training.source import Source

_ROWS_PER_WORKER = 4096
_WINDOW_ROWS = 32_768


@dataclass
class Scorer:
    spec: Spec
    replica: Replica
    shards: Shards
    scaler: Scaler
    team: Communicator
    reporter: Reporter

    @classmethod
    def load(cls, spec: Spec, checkpoint: Checkpoint, team: Communicator, reporter: Reporter) -> Self:
        """Load a version's weights, and none of its optimizer state."""
        reporter.begin("loading")
        replica, shards = Replica(build_model(spec)), Shards(spec, team, reporter, training=False)
        replica.load(checkpoint.state(DENSE))
        shards.load(checkpoint)
        return cls(spec, replica, shards, Scaler.from_state(checkpoint.state(SCALER)), team, reporter)

    def logits(
        self, source: Source, decoder: Decoder, phase: str, *, in_order: bool
    ) -> Iterator[tuple[Batch, Array]]:
        """This worker's slice of each batch. Out of order, workers need not read the same blocks."""
        streams = 1 if in_order else self.team.size
        order = Order(source.sizes, streams, _WINDOW_ROWS * streams, seed=None)
        batcher = Batcher(self.spec, self.scaler, self.team.rank, self.team.size)
        correction = correction_of(self.spec)
        self.reporter.begin(phase, source.rows)
        reader = Reader(source, order, decoder, ahead=True)
        batches = batcher.batches(reader, order, _ROWS_PER_WORKER * self.team.size)
        for batch in self.reporter.waiting("input", batches):
            vectors = self.shards.read(batch)
            logits = np.empty((0, len(self.spec.data.label)), np.float32)
            if batch.size:
                logits = self.replica.predict(padded(batch.inputs(vectors), _ROWS_PER_WORKER))
                logits = logits[: batch.size] + correction
            if not np.isfinite(logits).all():
                files = source.name_files(order.blocks_between(batch.span.start, batch.span.stop))
                raise DivergedError(f"The model's output is not a finite number for some rows of {files}.")
            yield batch, logits
            self.reporter.advance(batch.span.stop)

    def evaluate(self, source: Source) -> Metrics:
        no_rows = np.empty((0, len(self.spec.data.label)), np.float32)
        kept: dict[str, list[Array]] = {
            LABELS: [no_rows],
            WEIGHTS: [no_rows[:, 0]],
            USERS: [np.empty(0, np.uint64)],
        }
        scored = [no_rows]
        for batch, logits in self.logits(
            source, Decoder(self.spec, "evaluate"), "evaluating", in_order=False
        ):
            scored.append(logits)
            for name in kept.keys() & batch.rows.keys():
                kept[name].append(batch.rows[name])
        return measure(self.spec, self.team, *map(np.concatenate, (scored, *kept.values())))
