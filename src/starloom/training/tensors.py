"""Getting arrays into TensorFlow, and compiled functions called, with the least work for each step."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from starloom.jit import Array

Tensor = Any

_ALIGNMENT = 64


def tensor_buffer(shape: Sequence[int], dtype: Any = np.float32) -> Array:
    """An uninitialised array that TensorFlow can use without copying it."""
    memory = np.empty(np.dtype(dtype).itemsize * math.prod(shape) + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def as_tensor(array: Array) -> Tensor:
    flags = array.flags
    is_plain = array.size and array.dtype.kind in "fiu" and flags.writeable and flags.c_contiguous
    if is_plain and not array.ctypes.data % _ALIGNMENT:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return tf.constant(array)


@lru_cache(maxsize=32, typed=True)
def constant(value: object, dtype: Any = None) -> Tensor:
    """Making even a scalar tensor takes tens of microseconds."""
    return tf.constant(value, dtype)


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)


def unflatten(flat: Tensor, like: Sequence[Any]) -> list[Tensor]:
    """Cut into tensors of these shapes. What is left over is dropped."""
    pieces = tf.split(flat, [*(math.prod(each.shape) for each in like), -1])
    return [tf.reshape(piece, each.shape) for piece, each in zip(pieces, like, strict=False)]


def run_eagerly() -> None:
    """Run models line by line from now on, so that a debugger can see their values."""
    tf.config.run_functions_eagerly(True)


def compiled(function: Callable[..., Any], *signature: Any, xla: bool = True) -> Any:
    if tf.config.functions_run_eagerly():
        return function
    return tf.function(function, jit_compile=xla, autograph=False).get_concrete_function(*signature)


def call_flat(function: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Call a concrete function without checking each argument in Python, which takes 0.1 ms."""
    if tf.config.functions_run_eagerly():
        return list(function(*tensors) or ())
    return list(function.inference_fn.call_flat(*tensors, *function.captured_inputs) or ())
