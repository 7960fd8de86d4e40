"""Training on a topic without end. Offsets are saved with the weights, so each record counts once."""

import signal
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NoReturn

import numpy as np

from starloom.errors import StoppedError
from starloom.feed.batch import Batch
from starloom.feed.intake import Chunk
from starloom.feed.layout import NUMBERS
from starloom.feed.live import LiveMetrics
from starloom.feed.scaling import SAMPLE_ROWS
from starloom.feed.trainee import Step, Trainee
from starloom.jit import Array
from starloom.spec.job import Spec
from starloom.spec.manifest import Position
from starloom.spec.stream import Offsets
from starloom.training.checkpointer import Checkpointer
from starloom.training.communicator import Communicator
from starloom.training.curves import Curves
from starloom.training.lag import lag_of
from starloom.training.reader import Prefetcher
from starloom.training.reporter import Reporter
from starloom.training.schedules import Rate, multiplier

#: Numbers are scaled by their quantiles for good, so training waits for this many rows to find them in.
_FEWEST_SAMPLE_ROWS = 256
_IDLE_SECONDS = 0.02
_AHEAD_CHUNKS = 4


class Sampler:
    """Reads ahead for the rows that numbers are scaled by. They are trained on afterwards."""

    def __init__(self, spec: Spec, chunks: Iterator[Chunk], team: Communicator, reporter: Reporter) -> None:
        self._chunks, self._team, self._reporter = chunks, team, reporter
        self._held: list[Chunk] = []
        self._nothing = np.empty((0, len(spec.features.numeric)))

    def sample(self) -> Array:
        self._reporter.begin("waiting for rows to scale numbers by", _FEWEST_SAMPLE_ROWS)
        rows, deadline = 0, time.monotonic() + 1
        for chunk in self._chunks:
            if chunk.size or chunk.dropped.total():
                self._held.append(chunk)
            more, is_late = self._team.sum(np.array([chunk.size, time.monotonic() > deadline], float))
            self._reporter.advance(rows := rows + int(more))
            if rows >= (_FEWEST_SAMPLE_ROWS if is_late else SAMPLE_ROWS):
                break
        mine = np.concatenate([self._nothing, *(chunk.rows[NUMBERS] for chunk in self._held if chunk.size)])
        return np.concatenate([parcel[0] for parcel in self._team.exchange([[mine]] * self._team.size)[0]])

    def __iter__(self) -> Iterator[Chunk]:
        held, self._held = self._held, []
        return chain(held, self._chunks)


@dataclass
class StreamLoop:
    spec: Spec
    trainee: Trainee
    live: LiveMetrics
    checkpointer: Checkpointer
    team: Communicator
    reporter: Reporter
    #: As of the last checkpoint.
    position: Position
    #: This worker's, since then.
    _offsets: Offsets = field(default_factory=dict)
    _dropped: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._curves = Curves(self.reporter.journal, lambda: self.position.metrics | lag_of(self.reporter))

    def run(self, chunks: Iterable[Chunk]) -> NoReturn:
        asked_to_stop, checkpointer = threading.Event(), self.checkpointer
        # Until here there was nothing to save, and SIGTERM ended the process at once.
        signal.signal(signal.SIGTERM, lambda *_: asked_to_stop.set())
        batcher = self.trainee.batcher()
        ready = Prefetcher(((chunk, batcher.prepare(chunk.rows)) for chunk in chunks), _AHEAD_CHUNKS)
        nothing = Chunk({}, 0, None), batcher.prepare({})
        step, done = self.position.step, self.position.offset
        self.reporter.begin("streaming", done=done)
        rows, is_amid, is_draining = 0, False, False
        while True:
            # A checkpoint cannot fall among a message's rows, so those who are not there wait for the rest.
            with self.reporter.timing("input"):
                taken = None if is_draining and not is_amid else ready.take(0 if rows else _IDLE_SECONDS)
            chunk, batch = taken or nothing
            if taken:
                is_amid = chunk.offsets is None
                self._note(chunk)
            votes = [
                batch.size,
                is_amid,
                len(self._offsets),
                asked_to_stop.is_set(),
                checkpointer.is_due(),
                checkpointer.is_busy(),
            ]
            rows, amid, news, stop, due, busy = map(int, self.team.sum(np.array(votes, float)))
            if rows:
                step, done = step + 1, done + rows
                self._step(step, rows, chunk, batch)
            self.reporter.advance(done)
            is_free = not (busy or checkpointer.is_pending)
            is_draining = bool(amid and (stop or (due and is_free)))
            with self.reporter.timing("checkpoints"):
                if stop and not amid:
                    if news:
                        checkpointer.save(self._advance(step, done), self.trainee.freeze)
                    checkpointer.settle()
                    raise StoppedError(f"Stopped on request after step {step}.")
                starts = bool(due and news and is_free and not amid)
                position = self._advance(step, done) if starts else self.position
                checkpointer.tend(position, self.trainee.freeze, due=starts, busy=bool(busy))

    def _note(self, chunk: Chunk) -> None:
        saved = self.position.offsets
        self._offsets |= {p: offset for p, offset in (chunk.offsets or {}).items() if offset != saved.get(p)}
        self._dropped += chunk.dropped

    def _step(self, number: int, rows: int, chunk: Chunk, batch: Batch) -> None:
        # XLA compiles each shape, so there are two. A row weighs the same in a step that is not full.
        padded_rows = chunk.room if 8 * batch.size > chunk.room else chunk.room // 8
        rate = Rate(dense=multiplier(self.spec.training, number - 1))
        step = Step(number, self.spec.training.batch_size, rate, padded_rows, previews=True)
        stepped = self.trainee.step(
            batch, None, step, np.empty(0), lambda: f"offsets after {self.position.offsets}"
        )
        self.live.add(rows, batch.rows, stepped.logits)
        self._curves.step(number, rows, stepped.loss * self.spec.training.batch_size / rows)

    def _advance(self, step: int, done: int) -> Position:
        offsets, dropped = dict(self.position.offsets), Counter(self.position.dropped)
        for their_offsets, their_dropped in self.team.gather([list(self._offsets.items()), self._dropped]):
            offsets.update(their_offsets)
            dropped += their_dropped
        self._offsets, self._dropped = {}, Counter()
        metrics = self.live.measure() | self.trainee.descent.metrics()
        self.position = Position(step=step, offset=done, offsets=offsets, dropped=dropped, metrics=metrics)
        self.reporter.notes |= {"metrics": self.position.metrics, "dropped": self.position.dropped}
        return self.position
