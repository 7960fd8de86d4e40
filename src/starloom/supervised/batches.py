"""From a task's samples to one worker's slice of each global batch, ready on its device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, tee
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import tensorflow as tf

from starloom.errors import DataError
from starloom.jit import Array
from starloom.spec.supervised import SupervisedSpec
from starloom.storage.formats.base import Columns
from starloom.supervised.decoders import Decoders, uses_tensorflow
from starloom.supervised.files import Table
from starloom.supervised.task import Samples
from starloom.training.communicator import Communicator
from starloom.training.order import Order
from starloom.training.reader import Reader, Rows, prefetched
from starloom.training.tensors import Tensor, as_tensor

_AHEAD = 2
#: Of steps that are taken at once: how many, their bytes, and their rows times the model's weights.
_MOST_STEPS, _MOST_BYTES, _MOST_WORK = 32, 2**24, 2**30


class Batch(NamedTuple):
    #: Of the global batch.
    rows: int
    #: This worker's, as many at a time as go through the model at once: inputs, labels and last weights.
    parts: list[list[Tensor]]


class Batches:
    def __init__(self, given: Any, spec: SupervisedSpec, team: Communicator, *, training: bool) -> None:
        """Call from the main thread, since decoders end with the thread that forks them."""
        self._samples = samples = given if isinstance(given, Samples) else Samples(given)
        self._spec, self._team, self._shuffles = spec, team, training and spec.training.shuffle
        if isinstance(samples.rows, tf.data.Dataset | Iterator):
            raise DataError(
                "The task's data() gave a stream, in which a resumed job could not find its place. "
                "Give arrays, or Samples(rows, decode), whose decode may use TensorFlow."
            )
        self.rows = (
            samples.rows.source.rows if isinstance(samples.rows, Table) else _length(samples.rows, "data()")
        )
        if len(set(counts := team.gather(self.rows))) > 1 or not self.rows:
            raise DataError(f"The task's data() must give every worker all the rows, and gave them {counts}.")
        first = self._picker(0)(0, min(2, self.rows), 0, 1), (0,)
        #: A few rows, as `(inputs, labels, weights)`.
        self.example = self._decode(*first)
        count = (
            0
            if samples.decode is None or uses_tensorflow(lambda: self._decode(*first))
            else spec.data.decoders
        )
        self._decoders = Decoders(self._decode, count)

    def epoch(self, epoch: int, offset: int = 0, steps: int = 1) -> Iterator[Batch]:
        """Each holds up to `steps` whole batches, and is padded to that many."""
        return prefetched(self._batches(epoch, offset, steps), _AHEAD)

    def steps_at_once(self, weights: int) -> int:
        """A small model's step takes little longer than the Python around it. `decode` gets one batch."""
        size, arrays = self._spec.training.batch_size, tf.nest.flatten(self.example)
        most = (
            _MOST_BYTES // (size * sum(array[:1].nbytes for array in arrays)),
            _MOST_WORK // (size * weights),
        )
        return 1 if self._samples.decode else max(1, min(_MOST_STEPS, self.rows // size, *most))

    def close(self) -> None:
        self._decoders.close()

    def _batches(self, epoch: int, offset: int, steps: int) -> Iterator[Batch]:
        training, (rank, workers) = self._spec.training, (self._team.rank, self._team.size)
        pick, together = self._picker(epoch), steps * training.batch_size
        whole = max(offset, self.rows - (self.rows - offset) % training.batch_size)
        cuts = sorted({*range(offset, whole, together), whole, self.rows})
        picks, waiting = tee((pick(*span, rank, workers), span) for span in pairwise(cuts))
        decoded = self._decoders.map(
            (picked, (training.seed, epoch, start, rank)) for picked, (start, _) in picks if len(picked)
        )
        for picked, (start, stop) in waiting:
            arrays = tf.nest.flatten(next(decoded)) if len(picked) else [[]]
            if training.batch_size < stop - start < together:
                arrays = [np.resize(array, (together, *array.shape[1:])) for array in arrays]
            count = len(arrays[-1])
            size = training.micro_batch_size or max(1, count)
            parts = [[_on_device(array[at : at + size]) for array in arrays] for at in range(0, count, size)]
            yield Batch(stop - start, parts)

    def _picker(self, epoch: int) -> Callable[[int, int, int, int], Any]:
        """Gives a worker's slice of a span of the epoch: places in the rows, or rows of a table."""
        seed, table = [self._spec.training.seed, epoch] if self._shuffles else None, self._samples.rows
        if isinstance(table, Table):
            window = self._spec.data.window
            order = Order(table.source.sizes, window.streams if seed else 1, window.rows, seed)
            reader = Reader(table.source, order, _AsColumns(table.columns), ahead=True)
            return lambda *place: pa.record_batch(reader.read(*place) or {})
        places = np.random.RandomState(seed).permutation(self.rows) if seed else np.arange(self.rows)
        return lambda start, stop, rank, workers: places[
            start + (stop - start) * rank // workers : start + (stop - start) * (rank + 1) // workers
        ]

    def _decode(self, picked: Any, key: tuple[int, ...]) -> tuple[Any, Any, Array]:
        rows, decode = self._samples.rows, self._samples.decode
        found = picked if isinstance(rows, Table) else _each(rows, lambda column: _take(column, picked))
        found, source = (decode(found, np.random.default_rng(key)), "decode") if decode else (found, "data()")
        if not (isinstance(found, tuple) and len(found) in (2, 3)):
            raise DataError(f"The task's {source} must give (inputs, labels) or (inputs, labels, weights).")
        inputs, labels, *weights = found = _each(found, _as_array)
        if (count := _length(found, source)) != len(picked):
            raise DataError(f"The task's decode was given {len(picked)} rows, and gave {count}.")
        return (
            inputs,
            labels,
            np.float32(weights[0]).reshape(count) if weights else np.ones(count, np.float32),
        )


@dataclass
class _AsColumns:
    columns: Columns

    def __call__(self, batch: pa.RecordBatch) -> Rows:
        return dict(zip(batch.schema.names, batch.columns, strict=True))


def _each(rows: Any, function: Callable[[Any], Any]) -> Any:
    """Unlike in `tf.nest`, a list is a column and is not looked into."""
    if isinstance(rows, dict):
        return {name: _each(column, function) for name, column in rows.items()}
    return tuple(_each(column, function) for column in rows) if isinstance(rows, tuple) else function(rows)


def _take(column: Any, places: Array) -> Any:
    return [column[i] for i in places] if isinstance(column, list | range) else np.asarray(column)[places]


def _as_array(column: Any) -> Array:
    array = np.asarray(column)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def _length(rows: Any, source: str) -> int:
    lengths = _each(rows, lambda column: len(column) if hasattr(column, "__len__") else None)
    if len(found := set(tf.nest.flatten(lengths))) != 1 or None in found:
        raise DataError(f"The task's {source} must give arrays of one length, and gave lengths {lengths}.")
    return int(found.pop())


def _on_device(array: Array) -> Tensor:
    """The copy to a GPU, if there is one, is made here and not in the step."""
    return tf.identity(as_tensor(array)) if _has_gpu() else as_tensor(array)


@cache
def _has_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))
