"""What every kind of job has at hand on one worker: its stores, its inputs and its team."""

import gc
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from starloom.errors import StarloomError
from starloom.feed.selection import Selected, Selection
from starloom.spec.access import Credentials
from starloom.spec.command import CommandSpec
from starloom.spec.job import Spec
from starloom.spec.kinds import as_feed
from starloom.spec.snapshot import Snapshot
from starloom.spec.supervised import SupervisedSpec
from starloom.spec.work import Assignment, Result
from starloom.storage.checkpoints import Checkpoint
from starloom.storage.folders import lay_out
from starloom.storage.formats.base import Columns, Reading
from starloom.storage.inputs import InputFiles
from starloom.storage.stores import Stores
from starloom.training.checkpointer import Checkpointer
from starloom.training.communicator import Communicator
from starloom.training.loop import Learner, Loop
from starloom.training.range_test import range_test
from starloom.training.reporter import Reporter
from starloom.training.source import Source


class Site:
    def __init__(
        self,
        assignment: Assignment,
        latest: Callable[[], Credentials],
        team: Communicator,
        reporter: Reporter,
        scratch: Path,
    ) -> None:
        """`latest` gives the attempt's credentials, whose links the server renews.

        The workers of one machine or pod share `scratch`.
        """
        self.assignment, self.team, self.reporter, self.scratch = assignment, team, reporter, scratch
        self.any_spec = spec = assignment.spec
        if (options := getattr(assignment.work, "format", None)) and not isinstance(spec, CommandSpec):
            self.any_spec = spec.model_copy(update={"data": spec.data.model_copy(update={"format": options})})
        credentials = latest()
        self.kafka = credentials.user.kafka
        # Apart, so that the space's keys never open a location that a user named.
        self.own_stores, self.user_stores = Stores(credentials.stores), Stores(credentials.user)
        self._inputs, self._small_files_fetched = InputFiles(latest), threading.Event()
        self._fetching = threading.Thread(target=self._fetch_inputs, name="fetch", daemon=True)
        if isinstance(spec, Spec):  # any other says itself how it reads
            self._fetching.start()

    @property
    def spec(self) -> Spec:
        return as_feed(self.any_spec)

    @property
    def parent_spec(self) -> Spec | None:
        return as_feed(spec) if (spec := self.assignment.base_spec) else None

    def base(self) -> Checkpoint:
        assert self.assignment.base
        return Checkpoint(self.own_stores, self.assignment.base)

    def parent(self) -> Checkpoint | None:
        return self.base() if self.assignment.base else None

    def checkpointer(self, every: float) -> Checkpointer:
        folder, attempt = self.assignment.folder, self.assignment.attempt
        return Checkpointer(self.own_stores, folder, attempt, every, self.team, self.reporter)

    def train(self, learner: Learner, spec: Spec | SupervisedSpec) -> Result:
        self.reporter.begin("loading")
        if spec.training.range_test:
            return range_test(learner, spec.training, self.parent(), self.reporter)
        checkpointer, parent = self.checkpointer(spec.checkpoints.every), self.parent()
        if isinstance(spec, Spec):  # a supervised model has no rows, so all of it changes
            checkpointer.build_on(parent)
        return Loop(learner, spec.training, checkpointer, self.reporter).run(self.assignment.resume, parent)

    def select(self, snapshot: str, *, for_training: bool) -> Selected:
        spec = self.spec
        selection = Selection(spec, for_training, with_user=not for_training or bool(spec.data.split))
        source = self.source(snapshot, selection.all_columns)
        with self.reporter.timing("scanning"):
            return selection.apply(source)

    def source(self, snapshot: str, columns: Columns, *, keeps_empty_rows: bool = False) -> Source:
        assert not isinstance(self.any_spec, CommandSpec)
        reading = Reading(self.any_spec.data.format, columns.names, keeps_empty_rows)
        self.reporter.begin("scanning")
        if self._fetching.ident is None:
            self._fetching.start()
        self._small_files_fetched.wait()  # or the scan would fetch them too, one by one
        pinned = self.assignment.snapshots[snapshot]
        if isinstance(self.any_spec, SupervisedSpec):
            pinned = Snapshot(files=[file for file in pinned.files if file.size])
        with self.reporter.timing("scanning"):
            return Source(pinned, self._inputs, reading, self.team, self.reporter)

    def mount(self, snapshot: str, name: str, places: Sequence[str] = ()) -> Path:
        """A folder of a snapshot's files, which were pinned at `places`."""
        self.reporter.begin("mounting")
        pinned = self.assignment.snapshots[snapshot]
        with self.reporter.timing("input"):
            return self.once(
                f"inputs/{name}",
                lambda path: lay_out(pinned, places, self._inputs, path, self.reporter.pulse),
            )

    def once(self, name: str, make: Callable[[Path], None]) -> Path:
        """Something in `scratch` that the first worker to ask makes, while the others wait."""
        path = self.scratch / name
        unfinished = path.with_name(f".{path.name}-{os.getpid()}")
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                make(unfinished)
                unfinished.rename(path)
        return path

    def _fetch_inputs(self) -> None:
        """Fill the cache while the model is made ready. What fails here fails again where it is read."""
        team, snapshots = self.team, self.assignment.snapshots.values()
        files = [file for snapshot in snapshots for file in snapshot.files[team.rank :: team.size]]
        with suppress(StarloomError):
            try:
                self._inputs.fetch_small(files, team.size, self.reporter.pulse)
            finally:
                self._small_files_fetched.set()
            self._inputs.fetch_large(files, team.size)


@contextmanager
def long_import() -> Iterator[None]:
    """TensorFlow makes a million objects that live for good. Keep the collector from walking them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
