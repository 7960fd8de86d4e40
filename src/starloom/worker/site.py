"""What every kind of job has at hand on one worker: its stores, its inputs and its team."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from starloom.errors import StarloomError
from starloom.feed.selection import Selected, Selection
from starloom.spec.access import Credentials
from starloom.spec.work import Assignment
from starloom.storage.checkpoints import Checkpoint
from starloom.storage.formats.base import Columns, Reading
from starloom.storage.inputs import InputFiles
from starloom.storage.stores import Stores
from starloom.training.checkpointer import Checkpointer
from starloom.training.communicator import Communicator
from starloom.training.reporter import Reporter
from starloom.training.source import Source


class Site:
    def __init__(
        self,
        assignment: Assignment,
        latest: Callable[[], Credentials],
        team: Communicator,
        reporter: Reporter,
    ) -> None:
        """`latest` gives the attempt's credentials, whose links the server renews."""
        self.assignment, self.spec, self.team, self.reporter = assignment, assignment.spec, team, reporter
        if options := getattr(assignment.work, "format", None):
            data = self.spec.data.model_copy(update={"format": options})
            self.spec = self.spec.model_copy(update={"data": data})
        credentials = latest()
        self.kafka = credentials.user.kafka
        # Apart, so that the space's keys never open a location that a user named.
        self.own_stores, self.user_stores = Stores(credentials.stores), Stores(credentials.user)
        self._inputs, self._small_files_fetched = InputFiles(latest), threading.Event()
        threading.Thread(target=self._fetch_inputs, name="fetch", daemon=True).start()

    def base(self) -> Checkpoint:
        assert self.assignment.base
        return Checkpoint(self.own_stores, self.assignment.base)

    def parent(self) -> Checkpoint | None:
        return self.base() if self.assignment.base else None

    def checkpointer(self, every: float) -> Checkpointer:
        folder, attempt = self.assignment.folder, self.assignment.attempt
        return Checkpointer(self.own_stores, folder, attempt, every, self.team, self.reporter)

    def select(self, snapshot: str, *, for_training: bool) -> Selected:
        spec = self.spec
        selection = Selection(spec, for_training, with_user=not for_training or bool(spec.data.split))
        source = self.source(snapshot, selection.all_columns)
        with self.reporter.timing("scanning"):
            return selection.apply(source)

    def source(self, snapshot: str, columns: Columns, *, keeps_empty_rows: bool = False) -> Source:
        reading = Reading(self.spec.data.format, columns.names, keeps_empty_rows)
        self.reporter.begin("scanning")
        self._small_files_fetched.wait()  # or the scan would fetch them too, one by one
        with self.reporter.timing("scanning"):
            return Source(
                self.assignment.snapshots[snapshot], self._inputs, reading, self.team, self.reporter
            )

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
