"""Training a feed model on files, as the shared loop drives it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise

from starloom.feed.batch import Batch
from starloom.feed.decoding import Decoder
from starloom.feed.layout import NUMBERS
from starloom.feed.live import LiveMetrics
from starloom.feed.scaling import SAMPLE_ROWS
from starloom.feed.scorer import Scorer
from starloom.feed.trainee import Step, Trainee
from starloom.jit import Array
from starloom.spec.gate import Metrics
from starloom.spec.job import Spec
from starloom.spec.recipe import Shuffle
from starloom.storage.checkpoints import Checkpoint
from starloom.training.checkpointer import Pieces
from starloom.training.communicator import Communicator
from starloom.training.order import Order
from starloom.training.reader import Reader
from starloom.training.reporter import Reporter
from starloom.training.schedules import Rate
from starloom.training.source import Source

_UNSHUFFLED_WINDOW_ROWS = 32_768
_GLANCED_ROWS = 8192


@dataclass
class FeedLearner:
    spec: Spec
    samples: Source
    validation: Source | None
    team: Communicator
    reporter: Reporter
    parent_spec: Spec | None = None
    #: Measures what it likes before training, given the parent if there is one.
    preview: Callable[[Scorer | None], Metrics] = lambda _: {}

    @property
    def epoch_rows(self) -> int:
        return self.samples.rows

    @property
    def rate(self) -> float:
        return self._trainee.descent.rate

    def load(self, checkpoint: Checkpoint) -> None:
        self._trainee.load(checkpoint)

    def begin(self, parent: Checkpoint | None) -> Metrics:
        with self.reporter.timing("loading"):
            self._trainee.begin(parent, self.parent_spec, self._sample_numbers)
        return self.preview(self._trainee.scorer() if parent else None)

    def freeze(self, since: int) -> Pieces:
        return self._trainee.freeze(since)

    def batches(self, epoch: int, offset: int) -> Iterator[tuple[int, tuple[Order, Batch, Batch | None]]]:
        order = self._order(epoch)
        reader = Reader(self.samples, order, self._decoder, ahead=True)
        batches = self._trainee.batcher().batches(reader, order, self.spec.training.batch_size, offset)
        for batch, following in pairwise(chain(batches, [None])):
            assert batch
            yield len(batch.span), (order, batch, following)

    def step(
        self, batches: tuple[Order, Batch, Batch | None], step: int, rate: Rate, votes: Array
    ) -> tuple[float, Array]:
        order, batch, following = batches
        span, size, (rank, workers) = (
            batch.span,
            self.spec.training.batch_size,
            (self.team.rank, self.team.size),
        )
        # An epoch's last batch takes the shape of the others, unless its rows could affect each other.
        may_pad = span.start and self.spec.model.is_built_in and not self.spec.model.batch_norm
        usual_rows = size * (rank + 1) // workers - size * rank // workers if may_pad else 0
        loss, votes, logits = self._trainee.step(
            batch,
            following,
            Step(step, len(span), rate, usual_rows),
            votes,
            lambda: self.samples.name_files(order.blocks_between(span.start, span.stop)),
        )
        if self.reporter.journal:
            self._latest.add(batch.size, batch.rows, logits)
        return loss, votes

    def glance(self) -> Metrics:
        return {name: value for name, value in self._latest.measure().items() if name.endswith("auc")}

    def validate(self) -> Metrics:
        measured = self._trainee.scorer().evaluate(self.validation) if self.validation else {}
        return measured | self._trainee.descent.metrics()

    @cached_property
    def _trainee(self) -> Trainee:
        return Trainee(self.spec, self.team, self.reporter)

    @cached_property
    def _latest(self) -> LiveMetrics:
        without_users = self.spec.data.model_copy(update={"user": None})
        return LiveMetrics(
            self.spec.model_copy(update={"data": without_users}), _GLANCED_ROWS, Communicator()
        )

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self.spec, "train")

    def _order(self, epoch: int) -> Order:
        training = self.spec.training
        if training.shuffle is None:
            return Order(self.samples.sizes, 1, _UNSHUFFLED_WINDOW_ROWS, seed=None)
        return Order(
            self.samples.sizes, training.shuffle.streams, training.shuffle.rows, [training.seed, epoch]
        )

    def _sample_numbers(self) -> Array:
        """Every worker draws the same sample, shuffled even if training is not."""
        shuffle = Shuffle()
        order = Order(self.samples.sizes, shuffle.streams, shuffle.rows, [self.spec.training.seed])
        sample = Reader(self.samples, order, Decoder(self.spec, "scale")).read(
            0, min(SAMPLE_ROWS, order.rows)
        )
        assert sample
        numbers: Array = sample[NUMBERS]
        return numbers
