"""Making columns of values that each say which row and column they belong to."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from starloom.jit import Array


def grouped(groups: Array) -> Callable[[int], Array]:
    """A function from a group's number, below 65,536, to the places of its members, in order."""
    order = np.argsort(groups.astype(np.uint16), kind="stable")
    bounds = np.concatenate([[0], np.cumsum(np.bincount(groups))])
    return lambda group: order[bounds[group] : bounds[group + 1]] if group + 1 < len(bounds) else order[:0]


def column_of(values: pa.Array, rows: Array, count: int, *, as_lists: bool) -> pa.Array:
    """`rows` rises. Unless some row has several values, a row's value stands alone or is null."""
    lengths = np.bincount(rows, minlength=count)
    if as_lists or lengths.max() > 1:
        return pa.ListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32), values)
    return (
        values if len(values) == count else values.take(pa.array(np.cumsum(lengths) - 1, mask=lengths == 0))
    )


def texts_of(offsets: Array, content: Array) -> pa.Array:
    return pa.Array.from_buffers(
        pa.binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(content)]
    )
