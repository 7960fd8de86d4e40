"""What a worker does for each kind of job. TensorFlow is imported only by those that need it."""

import gc
import io
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from starloom.errors import DataError, StarloomError
from starloom.feed.decoding import Decoder
from starloom.feed.selection import Selected, Selection
from starloom.feed.staging import stage
from starloom.spec import locations
from starloom.spec.access import Credentials
from starloom.spec.snapshot import Snapshot
from starloom.spec.work import Assignment, Evaluate, Export, Predict, Result, Stage, Train
from starloom.storage.checkpoints import Checkpoint
from starloom.storage.formats.base import Columns, Reading
from starloom.storage.inputs import InputFiles
from starloom.storage.store import MARKER
from starloom.storage.stores import Stores
from starloom.training.checkpointer import Checkpointer
from starloom.training.communicator import Communicator
from starloom.training.loop import Loop
from starloom.training.reporter import Reporter
from starloom.training.source import Source


class Worker:
    def __init__(
        self,
        assignment: Assignment,
        latest: Callable[[], Credentials],
        team: Communicator,
        reporter: Reporter,
    ) -> None:
        """`latest` gives the attempt's credentials, whose links the server renews."""
        credentials = latest()
        self._inputs, self._small_files_fetched = InputFiles(latest), threading.Event()
        self._assignment, self._spec = assignment, assignment.spec
        if options := getattr(assignment.work, "format", None):
            data = self._spec.data.model_copy(update={"format": options})
            self._spec = self._spec.model_copy(update={"data": data})
        self._team, self._reporter = team, reporter
        # Apart, so that the space's keys never open a location that a user named.
        self._own_stores, self._user_stores = Stores(credentials.stores), Stores(credentials.user)

    def run(self) -> Result:
        threading.Thread(target=self._fetch_inputs, name="fetch", daemon=True).start()
        match work := self._assignment.work:
            case Train():
                result = self._train(work)
            case Evaluate():
                result = self._evaluate(work)
            case Predict():
                result = self._predict(work)
            case Export():
                result = self._export(work)
            case Stage():
                result = self._stage(work)
        seconds = {activity: round(spent, 3) for activity, spent in self._reporter.seconds.items()}
        return result.model_copy(update={"seconds": seconds})

    def _train(self, work: Train) -> Result:
        with _long_import():
            from starloom.feed.learner import FeedLearner
        assignment, spec = self._assignment, self._spec
        samples, validation, dropped = self._select(work.samples, for_training=True)
        if work.validation:
            validation, _, more = self._select(work.validation, for_training=False)
            dropped |= {f"validation/{key}": rows for key, rows in more.items()}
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
        result = loop.run(assignment.resume, self._base() if assignment.base else None)
        return result.model_copy(update={"dropped": dropped})

    def _evaluate(self, work: Evaluate) -> Result:
        with _long_import():
            from starloom.feed.scorer import Scorer
        samples, _, dropped = self._select(work.samples, for_training=False)
        self._reporter.say(f"Evaluating {work.model} on {samples.rows:,} rows.")
        scorer = Scorer.load(self._spec, self._base(), self._team, self._reporter)
        return Result(samples=samples.rows, metrics=scorer.evaluate(samples), dropped=dropped)

    def _predict(self, work: Predict) -> Result:
        with _long_import():
            from starloom.feed.prediction import predict
            from starloom.feed.scorer import Scorer
        columns = Decoder(self._spec, "predict").columns | Columns(work.keep)
        samples = self._source(work.samples, columns, keeps_empty_rows=True)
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

    def _stage(self, work: Stage) -> Result:
        assignment, selection = (
            self._assignment,
            Selection(self._spec, for_training=True, with_user=bool(self._spec.data.split)),
        )
        found = self._source(work.samples, selection.all_columns)
        good = selection.without_bad_rows(found)
        if not good.rows:
            raise DataError(f"All {found.rows:,} rows are bad.")
        # A folder for each attempt, so that no two ever write one file.
        folder = locations.join(
            work.destination, f"{assignment.folder.rpartition('/')[2]}-{assignment.attempt}"
        )
        store = self._user_stores.at(folder)
        files = stage(good, selection, store, folder, self._team, self._reporter)
        if self._team.rank == 0:
            store.write(locations.join(folder, MARKER), io.BytesIO())
        return Result(
            samples=good.rows,
            dropped={"max_bad_rows": found.rows - good.rows} if good.rows < found.rows else {},
            output=folder,
            snapshot=Snapshot(files=files),
        )

    def _fetch_inputs(self) -> None:
        """Fill the cache while TensorFlow is imported. What fails here fails again where it is read."""
        team = self._team
        files = [
            file
            for snapshot in self._assignment.snapshots.values()
            for file in snapshot.files[team.rank :: team.size]
        ]
        with suppress(StarloomError):
            try:
                self._inputs.fetch_small(files, team.size, self._reporter.pulse)
            finally:
                self._small_files_fetched.set()
            self._inputs.fetch_large(files, team.size)

    def _select(self, snapshot: str, *, for_training: bool) -> Selected:
        is_validated = not for_training or bool(self._spec.data.split)
        selection = Selection(self._spec, for_training, with_user=is_validated)
        source = self._source(snapshot, selection.all_columns)
        with self._reporter.timing("scanning"):
            return selection.apply(source)

    def _source(self, snapshot: str, columns: Columns, *, keeps_empty_rows: bool = False) -> Source:
        reading = Reading(self._spec.data.format, columns.names, keeps_empty_rows)
        self._reporter.begin("scanning")
        self._small_files_fetched.wait()  # or the scan would fetch them too, one by one
        with self._reporter.timing("scanning"):
            return Source(
                self._assignment.snapshots[snapshot], self._inputs, reading, self._team, self._reporter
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
