"""One worker's slice of a global batch, made ready for a step without touching any table."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import pyarrow as pa

from starloom.feed import routing
from starloom.feed.decoding import LABELS, WEIGHTS
from starloom.feed.keys import MISSING
from starloom.feed.layout import NUMBERS, VECTORS, Group, dims_of, groups_of
from starloom.feed.scaling import Scaler
from starloom.jit import Array
from starloom.spec.job import Spec
from starloom.training.order import Order
from starloom.training.reader import Reader, Rows, prefetched
from starloom.training.tensors import tensor_buffer

#: Enough to cover the pause while a window is read, at the usual batch size.
_PREFETCH_ROWS = 65_536


@dataclass
class _Lookup:
    group: Group
    #: Where each of the group's ids is among the distinct keys of its dim.
    places: Array
    #: For a multi-valued feature: where each row's list starts, and what each id's vector is scaled by.
    pooling: tuple[Array, Array] | None


@dataclass
class Batch:
    #: This worker's, which may be none.
    rows: Rows
    #: The global batch's rows in the epoch.
    span: range = range(0)
    size: int = 0
    keys: dict[int, routing.Distinct] = field(default_factory=dict)
    lookups: list[_Lookup] = field(default_factory=list)
    #: The model's inputs that no table is needed for.
    plain_inputs: dict[str, Array] = field(default_factory=dict)

    @property
    def targets(self) -> dict[str, Array]:
        return {name: self.rows[name] for name in (LABELS, WEIGHTS)}

    def inputs(self, vectors: Mapping[int, Array]) -> dict[str, Array]:
        """The model's inputs, given the vector of each distinct key."""
        inputs = dict(self.plain_inputs)
        for lookup in self.lookups:
            group = lookup.group
            inputs[group.name] = tensor_buffer((self.size, *group.shape))
            out = inputs[group.name].reshape(-1, group.dim)
            if lookup.pooling:
                routing.pool(vectors[group.dim], lookup.places, *lookup.pooling, out)
            else:
                routing.gather(vectors[group.dim], lookup.places, out)
        return inputs

    def key_gradients(self, of_inputs: Mapping[str, Array]) -> dict[int, Array]:
        """The gradient of each distinct key's vector."""
        sums = {dim: tensor_buffer((len(found.keys), dim)) for dim, found in self.keys.items()}
        for array in sums.values():
            array.fill(0)
        for lookup in self.lookups:
            group = lookup.group
            source = of_inputs[group.name].reshape(-1, group.dim)
            if lookup.pooling:
                routing.unpool(source, lookup.places, *lookup.pooling, sums[group.dim])
            else:
                routing.scatter_add(source, lookup.places, sums[group.dim])
        return sums


class Batcher:
    def __init__(self, spec: Spec, scaler: Scaler, rank: int = 0, workers: int = 1) -> None:
        self._groups, self._dims = groups_of(spec), dims_of(spec)
        self._scaler, self._rank, self._workers = scaler, rank, workers

    def batches(self, reader: Reader, order: Order, size: int, offset: int = 0) -> Iterator[Batch]:
        """The rest of an epoch, prepared in the background."""
        spans = (range(start, min(start + size, order.rows)) for start in range(offset, order.rows, size))
        batches = (
            self.prepare(reader.read(span.start, span.stop, self._rank, self._workers) or {}, span)
            for span in spans
        )
        return prefetched(batches, depth=max(2, _PREFETCH_ROWS // size))

    def prepare(self, rows: Rows, span: range = range(0)) -> Batch:
        batch = Batch(rows, span)
        if batch.rows:
            numbers = batch.rows[NUMBERS]
            batch.size = len(numbers)
            if numbers.size:
                scaled = tensor_buffer((batch.size, 2 * numbers.shape[1]))
                batch.plain_inputs[NUMBERS] = self._scaler.apply(numbers, scaled)
            if (vectors := batch.rows.get(VECTORS)) is not None:
                batch.plain_inputs[VECTORS] = tensor_buffer(vectors.shape)
                batch.plain_inputs[VECTORS][:] = vectors
        for dim in self._dims:
            groups = [group for group in self._groups if group.dim == dim and batch.size]
            flat = [self._flatten(batch, group) for group in groups]
            keys = np.concatenate([np.empty(0, np.uint64), *(ids for ids, _ in flat)])
            batch.keys[dim] = routing.distinct(keys, self._workers)
            places = np.split(batch.keys[dim].places, list(accumulate(len(ids) for ids, _ in flat)))
            batch.lookups += map(_Lookup, groups, places, (pooling for _, pooling in flat))
        return batch

    def _flatten(self, batch: Batch, group: Group) -> tuple[Array, tuple[Array, Array] | None]:
        ids = batch.rows[group.name]
        if not isinstance(ids, pa.Array):
            return ids.reshape(-1), None
        offsets, keys = ids.offsets.to_numpy(), ids.flatten().to_numpy()
        lengths = np.diff(offsets)
        if group.bag:
            divisors = np.maximum(lengths, 1) if group.bag.pooling == "mean" else np.ones(batch.size)
            scales = np.repeat((1 / divisors).astype(np.float32), lengths)
            if group.bag.weights:
                scales *= batch.rows[group.weights_name].flatten().to_numpy()
            return keys, (offsets - offsets[0], scales)
        mask = np.arange(group.shape[0]) < lengths[:, None]
        padded = np.full(mask.shape, MISSING)
        padded[mask] = keys
        batch.plain_inputs[group.mask_name] = mask.astype(np.float32)
        return padded.reshape(-1), None
