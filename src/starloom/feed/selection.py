"""Which of a snapshot's rows are trained on, held out, or left out.

Rows are chosen before they are put in order, so batches stay full, and a position in the data means
the same after a restart.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from starloom.errors import DataError
from starloom.feed import values
from starloom.feed.decoding import Decoder, labels_of
from starloom.feed.expressions import Derived
from starloom.feed.keys import crossed, keys_of
from starloom.jit import Array
from starloom.spec.expression import columns_in
from starloom.spec.job import Spec
from starloom.storage.formats.base import Columns
from starloom.training.source import BadValueError, Source

KEPT, _HELD_OUT, FILTERED, DOWNSAMPLED = _CLASSES = range(4)


class Selected(NamedTuple):
    kept: Source
    #: The rows that `data.split` holds out.
    held_out: Source | None
    #: How many were left out, by the key that said so.
    dropped: dict[str, int]


@dataclass(frozen=True)
class Selection:
    spec: Spec
    #: Only training rows are split and downsampled.
    for_training: bool
    #: Whether `data.user` is read, which only validation needs.
    with_user: bool
    #: Rows from this time on are held out.
    cut: float = np.inf

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.spec, "evaluate" if self.with_user else "train")

    @cached_property
    def columns(self) -> Columns:
        """Those that the choice depends on."""
        names = [*self._filtered_by, *self._split_by, *self.spec.data.label[: self._downsamples]]
        names = names or self.spec.data.label[: bool(self._held_share)]  # some column must count the rows
        return Columns(self.spec.data.stored_columns(*names))

    @property
    def is_choosy(self) -> bool:
        """Whether any good row may be left out or held out."""
        return bool(self.columns.names)

    @property
    def all_columns(self) -> Columns:
        return self.decoder.columns | self.columns

    def without_bad_rows(self, source: Source) -> Source:
        most = self.spec.data.max_bad_rows
        return source.without_bad_rows(self.all_columns, self.check, most) if most else source

    def apply(self, source: Source) -> Selected:
        """Each key that is set costs a pass over the columns that it needs."""
        good = self.without_bad_rows(source)
        dropped = {"max_bad_rows": source.rows - good.rows}
        kept, held_out = good, None
        if self.is_choosy:
            parts = good.divide(replace(self, cut=self._find_cut(good)), len(_CLASSES))
            kept, held_out = parts[KEPT], parts[_HELD_OUT] if self._split_by or self._held_share else None
            dropped |= {"filter": parts[FILTERED].rows, "keep_negatives": parts[DOWNSAMPLED].rows}
        dropped = {key: rows for key, rows in dropped.items() if rows}
        if not kept.rows or (held_out and not held_out.rows):
            fates = dropped | ({"split": held_out.rows} if held_out else {})
            taken = ", ".join(f"data.{key} takes {rows:,}" for key, rows in fates.items())
            raise DataError(
                f"Of {source.rows:,} rows, {taken}. None is left{' to validate on' * bool(kept.rows)}."
            )
        return Selected(kept, held_out, dropped)

    def check(self, batch: pa.RecordBatch) -> None:
        """Raises if a row that passes the filter is bad."""
        passed = np.flatnonzero(self._passes(batch))
        with _among(passed):
            if len(passed):
                batch = batch.take(passed) if len(passed) < len(batch) else batch
                self.decoder(batch)
                self._times(batch)

    def __call__(self, batch: pa.RecordBatch, file: int, rows: Array) -> Array:
        classes = np.full(len(batch), FILTERED)
        passed = np.flatnonzero(self._passes(batch))
        if not len(passed):
            return classes
        batch = batch.select(self.columns.names).take(passed)
        with _among(passed):
            classes[passed] = np.where(self._is_sampled(batch, file, rows[passed]), KEPT, DOWNSAMPLED)
            classes[passed[self._times(batch) >= self.cut]] = _HELD_OUT
        if share := self._held_share:
            # With another salt, so that which rows are held out says nothing about which are kept.
            classes[passed[self._draws(file, rows[passed], salt=1) < share * 2.0**64]] = _HELD_OUT
        return classes

    @property
    def _filtered_by(self) -> list[str]:
        return columns_in(self.spec.data.filter) if self.spec.data.filter else []

    @property
    def _split_by(self) -> list[str]:
        split = self.spec.data.split
        return [split.by] if self.for_training and split and split.by else []

    @property
    def _held_share(self) -> float | None:
        return self.spec.data.split.share if self.for_training and self.spec.data.split else None

    @property
    def _downsamples(self) -> bool:
        return self.for_training and self.spec.data.keep_negatives < 1

    def _passes(self, batch: pa.RecordBatch) -> Array:
        data = self.spec.data
        if data.filter is None:
            return np.ones(len(batch), bool)
        return Derived(batch, data, self._filtered_by).satisfies(data.filter)

    def _times(self, batch: pa.RecordBatch) -> Array:
        if not self._split_by:
            return np.zeros(len(batch))
        [name], data = self._split_by, self.spec.data
        column = Derived(batch, data, [name])[name]
        with values.naming(f'time "{name}"', "a time"):
            times = values.times_of(column, data.timezone)
            values.require(~np.isnan(times), times, "a time, for data.split")
        return times

    def _is_sampled(self, batch: pa.RecordBatch, file: int, rows: Array) -> Array:
        if not self._downsamples:
            return np.ones(len(batch), bool)
        data = self.spec.data
        labels = labels_of(Derived(batch, data, data.label[:1]), data.label[0], "binary", set())
        return np.asarray((labels > 0) | (self._draws(file, rows, salt=0) < data.keep_negatives * 2.0**64))

    def _draws(self, file: int, rows: Array, salt: int) -> Array:
        """By the seed and a row's place, so that every epoch, attempt and worker chooses the same ones."""
        place = np.full(len(rows), (self.spec.training.seed << 32) + file + 1, np.uint64)
        return crossed(place, keys_of(pa.array(rows), np.uint64(salt)))

    def _find_cut(self, source: Source) -> float:
        split = self.spec.data.split
        if not (split and self._split_by):
            return np.inf
        if split.at:
            return split.at.replace(tzinfo=split.at.tzinfo or ZoneInfo(self.spec.data.timezone)).timestamp()

        def latest(batch: pa.RecordBatch) -> float:
            passed = np.flatnonzero(self._passes(batch))
            with _among(passed):
                return float(self._times(batch.take(passed)).max()) if len(passed) else -np.inf

        assert split.last
        # Just after, so that of whole days the last one alone is `last: 1d`.
        return float(max(source.survey(self.columns, latest), default=0) - split.last + 0.5)


@contextmanager
def _among(rows: Array) -> Iterator[None]:
    """For work on some of a batch's rows, whose errors count only those."""
    try:
        yield
    except BadValueError as error:
        error.row = int(rows[error.row])
        raise
