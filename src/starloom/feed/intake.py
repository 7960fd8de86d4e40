"""One worker's part of a topic, as decoded rows in pieces no larger than its share of a step."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from confluent_kafka import Message

from starloom.feed.decoding import LABELS
from starloom.feed.selection import DOWNSAMPLED, FILTERED, KEPT, Selection
from starloom.jit import Array
from starloom.spec.job import Spec
from starloom.spec.stream import BAD_MESSAGE_WINDOW, Offsets, Stream
from starloom.storage.formats import messages as formats
from starloom.storage.kafka import TopicShare
from starloom.training.dead_letters import DeadLetters
from starloom.training.reader import Rows, concatenate

#: How long a step waits to be filled.
_LINGER_SECONDS = 0.1


@dataclass
class Chunk:
    rows: Rows
    #: The most rows that one may have.
    room: int
    #: Where the partitions go on after it. None if it ends among the rows of messages read together.
    offsets: Offsets | None
    dropped: Counter[str] = field(default_factory=Counter)

    @property
    def size(self) -> int:
        return len(self.rows[LABELS]) if self.rows else 0


class Intake:
    def __init__(
        self, spec: Spec, stream: Stream, share: TopicShare, letters: DeadLetters, say: Callable[[str], None]
    ) -> None:
        # Every record is scored before it is trained on, so none is held out.
        unsplit = spec.model_copy(update={"data": spec.data.model_copy(update={"split": None})})
        self._selection = Selection(unsplit, for_training=True, with_user=True)
        self._columns = self._selection.all_columns
        self._batch_size, self._stream = spec.training.batch_size, stream
        self._share, self._letters, self._say = share, letters, say
        self._unseen, self._rows_seen = set(self._columns.names), 0

    def chunks(self) -> Iterator[Chunk]:
        """Without end, and at least one each `_LINGER_SECONDS`, which may be empty."""
        share, letters = self._share, self._letters
        linger = min(_LINGER_SECONDS, self._stream.delta_every / 2)
        rows_each = float(self._batch_size) if self._stream.format == "arrow" else 1.0
        while True:
            room = max(1, math.ceil(self._batch_size * share.fraction))
            bad, gone = letters.count, share.gone
            messages = share.read(min(max(1, int(room / rows_each)), 1_000_000), linger)
            decoded = letters.sift(messages, self._decode)
            dropped = sum(
                (counts for _, counts in decoded),
                Counter(max_bad=letters.count - bad, if_gone=share.gone - gone),
            )
            pieces = [rows for rows, _ in decoded if rows]
            whole = Chunk(concatenate(pieces) if pieces else {}, room, dict(share.offsets), dropped)
            if messages and self._stream.format == "arrow":
                rows_each = max(1.0, whole.size / len(messages))
            yield from _cut(whole)

    def _decode(self, messages: Sequence[Message]) -> tuple[Rows, Counter[str]]:
        batch, counts = formats.parse(self._stream.format, [m.value() for m in messages], self._columns)
        dropped: Counter[str] = Counter()
        self._look_for_columns(batch)
        if self._selection.is_choosy and len(batch):
            classes = self._selection(batch, 0, _identities(messages, counts))
            dropped.update(
                filter=int((classes == FILTERED).sum()), keep_negatives=int((classes == DOWNSAMPLED).sum())
            )
            batch = batch.filter(classes == KEPT)
        return self._selection.decoder(batch) if len(batch) else {}, dropped

    def _look_for_columns(self, batch: pa.RecordBatch) -> None:
        """A message names its own columns, so a misspelt feature would pass for a missing value."""
        self._unseen = {name for name in self._unseen if batch[name].null_count == len(batch)}
        self._rows_seen += len(batch)
        if self._unseen and self._rows_seen >= BAD_MESSAGE_WINDOW:
            self._say(f"All of the first {self._rows_seen:,} rows lack: {', '.join(sorted(self._unseen))}.")
            self._unseen = set()


def _identities(messages: Sequence[Message], counts: Array) -> Array:
    """A number for each row, by which downsampling chooses the same ones whatever they are read with."""
    places = np.array([(m.offset(), m.partition()) for m in messages], np.uint64) @ np.array(
        [2**12, 1], np.uint64
    )
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.asarray(np.repeat(places, counts) + within.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))


def _cut(whole: Chunk) -> Iterator[Chunk]:
    if whole.size <= whole.room:
        yield whole
        return
    for start in range(0, whole.size, whole.room):
        rows = {name: array[start : start + whole.room] for name, array in whole.rows.items()}
        is_last = start + whole.room >= whole.size
        yield (
            Chunk(rows, whole.room, whole.offsets, whole.dropped)
            if is_last
            else Chunk(rows, whole.room, None)
        )
