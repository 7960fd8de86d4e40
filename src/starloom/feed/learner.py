"""A feed model's training step, as the shared loop drives it."""

from collections.abc import Iterator
from itertools import chain, pairwise

import numpy as np

from starloom.errors import DivergedError
from starloom.feed.batch import Batch, Batcher
from starloom.feed.decoding import Decoder
from starloom.feed.eviction import evict
from starloom.feed.layout import NUMBERS, groups_of
from starloom.feed.network import build_model, loss_of
from starloom.feed.optimizers import dense_optimizer
from starloom.feed.scaling import SAMPLE_ROWS, Scaler
from starloom.feed.scorer import DENSE, SCALER, Scorer
from starloom.feed.shards import Shards
from starloom.jit import Array
from starloom.spec.gate import Metrics
from starloom.spec.job import Shuffle, Spec
from starloom.storage.checkpoints import Checkpoint, Piece
from starloom.training.checkpointer import Pieces
from starloom.training.communicator import Communicator
from starloom.training.order import Order
from starloom.training.reader import Reader
from starloom.training.replica import TrainingReplica
from starloom.training.reporter import Reporter
from starloom.training.source import Source

_UNSHUFFLED_WINDOW_ROWS = 32_768


class FeedLearner:
    def __init__(
        self, spec: Spec, samples: Source, validation: Source | None, team: Communicator, reporter: Reporter
    ) -> None:
        self._spec, self._samples, self._validation = spec, samples, validation
        self._team, self._reporter = team, reporter
        self._decoder = Decoder(spec, "train")

    @property
    def epoch_rows(self) -> int:
        return self._samples.rows

    def load(self, checkpoint: Checkpoint | None) -> None:
        spec = self._spec
        self._shards = Shards(spec, self._team, self._reporter, training=True)
        embedded = [group.name for group in groups_of(spec)]
        self._replica = TrainingReplica(
            build_model(spec), dense_optimizer(spec), loss_of(spec), embedded, spec.training.seed
        )
        if checkpoint is None:
            self._scaler = self._fit_scaler()
            return
        self._replica.load(next(checkpoint.arrays(DENSE)))
        self._scaler = Scaler.from_state(next(checkpoint.arrays(SCALER)))
        self._shards.load(checkpoint)

    def freeze(self) -> Pieces:
        if self._team.rank:
            return self._shards.freeze()
        return self._shards.freeze(Piece(DENSE, self._replica.state()), Piece(SCALER, self._scaler.state()))

    def batches(self, epoch: int, offset: int) -> Iterator[tuple[int, tuple[Batch, Batch | None]]]:
        order = self._order(epoch)
        batcher = Batcher(self._spec, self._scaler, self._team.rank, self._team.size)
        batches = batcher.batches(
            Reader(self._samples, order, self._decoder, ahead=True),
            order,
            self._spec.training.batch_size,
            offset,
        )
        for batch, following in pairwise(chain(batches, [None])):
            assert batch
            yield len(batch.span), (batch, following)

    def step(
        self, batches: tuple[Batch, Batch | None], step: int, rate_scale: float, votes: Array
    ) -> tuple[float, Array]:
        batch, following = batches
        vectors = self._shards.pull(batch, step)
        if batch.size:
            inputs = batch.inputs(vectors)
            with self._reporter.timing("dense"):
                of_inputs, update = self._replica.gradients(
                    inputs, batch.targets, len(batch.span), step, self._team.rank
                )
        else:
            of_inputs, update = {}, self._replica.no_update()
        tallies = np.append(votes, sum(rows.bytes for rows in self._shards.stores))
        update, tallies = self._shards.push(
            batch, batch.key_gradients(of_inputs), following, [update, tallies]
        )
        if not np.isfinite(update).all():
            raise self._diverged(batch, step, float(update[-1]))
        self._shards.update(step, rate_scale)
        with self._reporter.timing("dense"):
            self._replica.apply(update, rate_scale)
        evict(self._shards.stores, self._spec.embeddings, step, tallies[-1], self._team)
        return float(update[-1]), tallies[:-1]

    def validate(self) -> Metrics:
        if self._validation is None:
            return {}
        scorer = Scorer(self._spec, self._replica, self._shards, self._scaler, self._team, self._reporter)
        return scorer.evaluate(self._validation)

    def _order(self, epoch: int) -> Order:
        training = self._spec.training
        if training.shuffle is None:
            return Order(self._samples.sizes, 1, _UNSHUFFLED_WINDOW_ROWS, seed=None)
        return Order(
            self._samples.sizes, training.shuffle.streams, training.shuffle.rows, [training.seed, epoch]
        )

    def _fit_scaler(self) -> Scaler:
        """Every worker draws the same sample, shuffled even if training is not."""
        if not self._spec.features.numeric:
            return Scaler.fit(np.empty((0, 0)))
        shuffle = Shuffle()
        order = Order(self._samples.sizes, shuffle.streams, shuffle.rows, [self._spec.training.seed])
        decoder = Decoder(self._spec, "scale")
        sample = Reader(self._samples, order, decoder).read(0, min(SAMPLE_ROWS, order.rows))
        assert sample
        return Scaler.fit(sample[NUMBERS])

    def _diverged(self, batch: Batch, step: int, loss: float) -> DivergedError:
        files = self._samples.name_files(batch.order.blocks_between(batch.span.start, batch.span.stop))
        what = (
            "A gradient is not finite"
            if np.isfinite(loss)
            else f"The loss is {str(loss).replace('nan', 'NaN')}"
        )
        return DivergedError(
            f"{what} at step {step}, on rows from {files}. Lower training.learning_rate, "
            "or look there for extreme labels or weights."
        )
