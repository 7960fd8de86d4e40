"""Saving checkpoints while training goes on, and finding the newest one that is whole."""

import ctypes
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

import numpy as np

from starloom.errors import DamagedError, DivergedError
from starloom.spec import locations
from starloom.spec.manifest import CheckpointRef, Layer, Manifest, Part, Position, manifest_path
from starloom.storage.checkpoints import Checkpoint, Piece, write_manifest, write_parts
from starloom.storage.stores import Stores
from starloom.training.communicator import Communicator
from starloom.training.reporter import Reporter

#: A frozen state. Closing it lets go of what it holds.
Pieces = Generator[Piece, None, None]
#: Freezes what has changed after a step. After step 0, that is everything.
Freeze = Callable[[int], Pieces]


class Checkpointer:
    """Every worker writes its own parts. When all have, rank 0 commits them with the manifest."""

    def __init__(
        self, stores: Stores, folder: str, attempt: int, every: float, team: Communicator, reporter: Reporter
    ) -> None:
        self._since, self._beneath = 0, list[Layer]()
        self._on_commit: Callable[[Position], None] | None = None
        self._stores, self._folder, self._attempt = stores, folder, attempt
        self._every, self._team, self._reporter = every, team, reporter
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._number = 0
        self._began = time.monotonic()
        self._writing: tuple[Position, Future[list[Part]]] | None = None
        self._committing: Future[CheckpointRef] | None = None

    def build_on(self, base: Checkpoint | None) -> None:
        """Make every checkpoint a delta of this one."""
        self._since, self._beneath = (base.manifest.position.step, base.ref.layers) if base else (0, [])

    def roll(self, on_commit: Callable[[Position], None]) -> None:
        """Make each checkpoint a delta of the one before it. Rank 0 calls `on_commit` in the background."""
        self._on_commit = on_commit

    @property
    def is_pending(self) -> bool:
        return self._writing is not None

    def is_due(self) -> bool:
        return time.monotonic() - self._began >= self._every

    def is_busy(self) -> bool:
        """Whether this worker is still writing. Raises what went wrong in the background."""
        for future in (self._writing and self._writing[1], self._committing):
            if future and not future.done():
                return True
            if future:
                future.result()
        return False

    def tend(self, position: Position, freeze: Freeze, *, due: bool, busy: bool) -> None:
        """Call after each step, with whether any worker found a checkpoint due, or was busy."""
        if busy:
            return
        if self._writing:
            self._commit()
        elif due:
            self._start(position, freeze)

    def save(self, position: Position, freeze: Freeze) -> CheckpointRef:
        """Write a checkpoint and wait until it is committed."""
        # Hand back the buffers that reading freed, so that writing does not add to the peak.
        ctypes.CDLL(None).malloc_trim(0)
        self._commit()
        self._start(position, freeze)
        self._commit()
        ref = self._committing.result().model_dump() if self._committing else None
        return CheckpointRef(**self._team.gather(ref)[0])

    def settle(self) -> None:
        """Wait for a checkpoint that is on its way."""
        self._commit()
        if self._committing:
            self._committing.result()

    def restore(
        self, candidates: Sequence[CheckpointRef], load: Callable[[Checkpoint], None]
    ) -> Checkpoint | None:
        """Load the first candidate that every worker finds whole. `load` must start afresh."""
        for ref in candidates:
            damage = None
            try:
                checkpoint = Checkpoint(self._stores, ref)
                load(checkpoint)
                if (best_ref := ref.best(checkpoint.manifest.position)) != ref:
                    best = Checkpoint(self._stores, best_ref)
                    for part in best.manifest.parts[self._team.rank :: self._team.size]:
                        best.read(part)
                        self._reporter.pulse()
            except DamagedError as error:
                damage = str(error)
            if not (damage := next(filter(None, self._team.gather(damage)), None)):
                return checkpoint
            self._reporter.say(f"Refused a checkpoint, and going back to the one before it: {damage}")
        return None

    def _start(self, position: Position, freeze: Freeze) -> None:
        pieces = freeze(self._since)
        if self._on_commit:
            self._since = position.step
        self._number += 1
        self._began = time.monotonic()
        self._writing = position, self._writer.submit(self._write_parts, self._url(), position, pieces)

    def _write_parts(self, url: str, position: Position, pieces: Pieces) -> list[Part]:
        with closing(pieces):
            return list(
                write_parts(self._stores.at(url), url, self._team.rank, self._checked(pieces, position))
            )

    def _checked(self, pieces: Iterable[Piece], position: Position) -> Iterator[Piece]:
        for piece in pieces:
            if not all(np.isfinite(array).all() for array in piece.arrays.values()):
                raise DivergedError(
                    f"By step {position.step}, weights in {piece.group} are no longer finite. "
                    "Lower training.learning_rate."
                )
            yield piece
            self._reporter.pulse()

    def _commit(self) -> None:
        if self._writing is None:
            return
        (position, written), self._writing = self._writing, None
        everyone = self._team.gather([part.model_dump() for part in written.result()])
        if self._team.rank == 0:
            if self._committing:
                self._committing.result()
            manifest = Manifest(
                follows=self._beneath[-1].identity if self._beneath else None,
                position=position,
                parts=[part for parts in everyone for part in parts],
            )
            self._committing = self._writer.submit(self._write_manifest, self._url(), manifest)

    def _write_manifest(self, url: str, manifest: Manifest) -> CheckpointRef:
        ref = write_manifest(self._stores.at(url), url, manifest)
        self._reporter.checkpoints += 1
        self._reporter.pulse(now=True)
        if self._on_commit:
            # Only the catalog knows all of a stream's layers, because it compacts them.
            self._beneath = ref.layers
            self._on_commit(manifest.position)
            return ref
        self._reporter.say(f"Checkpoint at step {manifest.position.step}: {url}")
        return ref.model_copy(update={"beneath": self._beneath})

    def _url(self) -> str:
        return locations.join(self._folder, manifest_path(self._attempt, self._number))
