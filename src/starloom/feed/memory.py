"""Arrays that can grow to the size of the machine without ever moving."""

import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from starloom.jit import Array

_MAP_NORESERVE = 0x4000
_MADV_POPULATE_WRITE = 23
_CHUNK = 2 * 2**20
_CHUNKS_AHEAD = 4


def _yield_to_everything() -> None:
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


_pager = ThreadPoolExecutor(1, "pager", _yield_to_everything)
# The mmap module's own madvise holds the GIL.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def reserve(rows: int, width: int, dtype: type) -> Array:
    """Zeros that take memory only as they are written to."""
    size = max(1, rows * width * np.dtype(dtype).itemsize)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    with suppress(OSError):  # only a hint, which some kernels do not take
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray((rows, width), dtype, memory)


def page_in_ahead(array: Array, before: int, now: int) -> None:
    """A reserved array's used rows have grown. Have an idle core fault in the pages that come next.

    In a virtual machine a fresh page can cost a millisecond a megabyte, and every worker would wait.
    """
    first, last = (rows * array.strides[0] // _CHUNK for rows in (before, now))
    for chunk in range(max(first + _CHUNKS_AHEAD, last), last + _CHUNKS_AHEAD):
        _pager.submit(_page_in, array.reshape(-1).view(np.uint8)[(chunk + 1) * _CHUNK :][:_CHUNK])


def _page_in(span: Array) -> None:
    _madvise(span.ctypes.data, span.nbytes, _MADV_POPULATE_WRITE)
