"""Ways to sum a flat tensor over all workers. Each gives every worker the same bits."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import tensorflow as tf

from starloom.jit import Array
from starloom.spec.supervised import Algorithm
from starloom.training.communicator import Communicator
from starloom.training.grid import Grid, Group
from starloom.training.tensors import Tensor, as_tensor, tensor_buffer

#: Up to this many bytes from each worker, one round costs less than two that each move a share.
_ONE_ROUND_BYTES = 2**18


def allreduce(team: Communicator, tensor: Tensor, algorithm: Algorithm) -> Tensor:
    if team.size == 1:
        return tensor
    if algorithm == "direct":
        return as_tensor(_direct(team, np.asarray(tensor)))
    assert team.horovod
    groups = _own_groups(team.grid, team.rank, algorithm)
    if len(groups) == 1 or algorithm == team.horovod.built_in:
        return team.horovod.allreduce(tensor)
    if algorithm == "hierarchical":
        # Jia et al., "Highly Scalable Deep Learning Training System": only each pod's first worker sends.
        pod, leaders = groups
        tensor = team.horovod.allreduce(tensor, pod)
        if team.rank == pod[0]:
            tensor = team.horovod.allreduce(tensor, leaders)
        return team.horovod.broadcast(tensor, pod)
    # Mikami et al., "Massively Distributed SGD": each axis leaves the next a smaller share to sum.
    *inner, outer = groups
    length, padding = tensor.shape[0], -tensor.shape[0] % (team.size // len(outer))
    tensor = tf.pad(tensor, [[0, padding]]) if padding else tensor
    for group in inner:
        tensor = team.horovod.reducescatter(tensor, group)
    tensor = team.horovod.allreduce(tensor, outer)
    for group in reversed(inner):
        tensor = team.horovod.allgather(tensor, group)
    return tensor[:length] if padding else tensor


@lru_cache
def _own_groups(grid: Grid, rank: int, algorithm: Algorithm) -> list[Group]:
    return [group for axis in grid.lines(algorithm) for group in axis if rank in group]


def _direct(team: Communicator, array: Array) -> Array:
    """Every worker sends to every other. Sums go in the order of the ranks, however the array was cut."""
    if team.size == 2:
        return _total(team.pair(array))
    if array.nbytes * (team.size - 1) <= _ONE_ROUND_BYTES:
        return _total([part for [part] in team.exchange([[array]] * team.size)[0]])
    own = _total([part for [part] in team.exchange([[a] for a in np.array_split(array, team.size)])[0]])
    shares = [share for [share] in team.exchange([[own]] * team.size)[0]]
    return np.concatenate(shares, out=tensor_buffer(array.shape, array.dtype))


def _total(arrays: Sequence[Array]) -> Array:
    if arrays[0].dtype == np.float16:  # which NumPy adds one number at a time
        return np.asarray(_total_of_halves([as_tensor(array) for array in arrays]))
    total: Array = np.add(arrays[0], arrays[1], out=tensor_buffer(arrays[0].shape))
    for array in arrays[2:]:
        total += array
    return total


@tf.function(jit_compile=True, autograph=False)  # type: ignore[untyped-decorator]
def _total_of_halves(tensors: list[Tensor]) -> Tensor:
    return tf.cast(tf.add_n([tf.cast(tensor, tf.float32) for tensor in tensors]), tf.float16)
