"""What a worker does for each kind of job. TensorFlow is imported only by those that need it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from starloom.feed.decoding import Decoder
from starloom.spec import locations
from starloom.spec.access import Credentials
from starloom.spec.work import Assignment, Evaluate, Export, Predict, Result, Train
from starloom.storage.blocks import Columns
from starloom.storage.checkpoints import Checkpoint
from starloom.storage.stores import Stores
from starloom.training.checkpointer import Checkpointer
from starloom.training.communicator import Communicator
from starloom.training.loop import Loop
from starloom.training.reporter import Reporter
from starloom.training.source import Source


class Worker:
    def __init__(
        self, assignment: Assignment, credentials: Credentials, team: Communicator, reporter: Reporter
    ) -> None:
        self._assignment, self._spec = assignment, assignment.spec
        self._team, self._reporter = team, reporter
        # Apart, so that the space's keys never open a location that a user named.
        self._own_stores, self._user_stores = Stores(credentials.stores), Stores(credentials.user)

    def run(self) -> Result:
        match work := self._assignment.work:
            case Train():
                result = self._train(work)
            case Evaluate():
                result = self._evaluate(work)
            case Predict():
                result = self._predict(work)
            case Export():
                result = self._export(work)
        seconds = {activity: round(spent, 3) for activity, spent in self._reporter.seconds.items()}
        return result.model_copy(update={"seconds": seconds})

    def _train(self, work: Train) -> Result:
        with _long_import():
            from starloom.feed.learner import FeedLearner
        assignment, spec = self._assignment, self._spec
        samples = self._source(work.samples, Decoder(spec, "train").columns)
        validation = (
            self._source(work.validation, Decoder(spec, "evaluate").columns) if work.validation else None
        )
        self._reporter.say(f"Training {spec.name} on {samples.rows:,} rows with {self._team.describe()}.")
        self._reporter.begin("loading")
        learner = FeedLearner(spec, samples, validation, self._team, self._reporter)
        checkpointer = Checkpointer(
            self._own_stores,
            assignment.folder,
            assignment.attempt,
            spec.checkpoints.every,
            self._team,
            self._reporter,
        )
        loop = Loop(learner, spec.training, checkpointer, self._reporter)
        return loop.run(assignment.resume, self._base() if assignment.base else None)

    def _evaluate(self, work: Evaluate) -> Result:
        with _long_import():
            from starloom.feed.scorer import Scorer
        samples = self._source(work.samples, Decoder(self._spec, "evaluate").columns)
        self._reporter.say(f"Evaluating {work.model} on {samples.rows:,} rows.")
        scorer = Scorer.load(self._spec, self._base(), self._team, self._reporter)
        return Result(samples=samples.rows, metrics=scorer.evaluate(samples))

    def _predict(self, work: Predict) -> Result:
        with _long_import():
            from starloom.feed.prediction import predict
            from starloom.feed.scorer import Scorer
        samples = self._source(
            work.samples, Columns([*Decoder(self._spec, "predict").columns.names, *work.keep])
        )
        scorer = Scorer.load(self._spec, self._base(), self._team, self._reporter)
        predict(scorer, samples, work.keep, self._user_stores.at(work.output), work.output)
        return Result(samples=samples.rows, output=work.output)

    def _export(self, work: Export) -> Result:
        folder = locations.join(work.destination, *work.model.split("@"))
        if self._team.rank == 0:
            checkpoint = self._base()
            self._reporter.begin("exporting", len(checkpoint.manifest.parts))
            for done, _ in enumerate(checkpoint.copy(self._user_stores.at(folder), folder), 1):
                self._reporter.advance(done)
        return Result(output=folder)

    def _source(self, snapshot: str, columns: Columns) -> Source:
        return Source(
            self._assignment.snapshots[snapshot], self._user_stores, columns, self._team, self._reporter
        )

    def _base(self) -> Checkpoint:
        ref = self._assignment.base
        assert ref
        return Checkpoint(self._own_stores.at(ref.url), ref)


@contextmanager
def _long_import() -> Iterator[None]:
    """TensorFlow makes a million objects that live for good. Keep the collector from walking them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
