"""Decoding batches in forked processes, which hand their arrays back through a ring of shared memory."""

import multiprocessing
import os
import pickle
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from itertools import accumulate, cycle
from typing import Any

import numpy as np
from tensorflow.python.framework import op_callbacks

from starloom.errors import UnavailableError
from starloom.training.processes import die_with_parent
from starloom.training.shared_memory import Mailbox
from starloom.training.tensors import tensor_buffer

#: A pickle, and the sizes of the arrays that lie in the slot beside it.
_Notice = tuple[bytes, list[int]]

#: In a decoder: the function and the ring, which the fork brought along.
_inherited: tuple[Callable[..., Any], list[Mailbox]]


def uses_tensorflow(function: Callable[[], object]) -> bool:
    """Its runtime hangs in a fork. Its ops let go of the GIL, so a thread serves as well."""
    seen: list[object] = []

    def note(kind: object, *_: object, **__: object) -> None:
        seen.append(kind)

    op_callbacks.add_op_callback(note)
    try:
        function()
    finally:
        op_callbacks.remove_op_callback(note)
    return bool(seen)


class Decoders:
    def __init__(self, function: Callable[..., Any], count: int | None) -> None:
        """By default as many as the worker has threads. With 0, the caller's thread does the work."""
        count = int(os.environ.get("TF_NUM_INTRAOP_THREADS", 1)) if count is None else count
        self._function, self._pool = function, None
        self._ring = [Mailbox(os.memfd_create("starloom-batch")) for _ in range(2 * count)]
        if count:
            context = multiprocessing.get_context("fork")
            self._pool = ProcessPoolExecutor(count, context, _begin, (function, self._ring))
            self._pool.submit(int).result()  # which forks them all

    def map(self, calls: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """In order. One at a time may be under way."""
        if self._pool is None:
            yield from (self._function(*arguments) for arguments in calls)
            return
        underway: deque[tuple[int, Future[_Notice]]] = deque()
        try:
            for slot, arguments in zip(cycle(range(len(self._ring))), calls):
                if len(underway) == len(self._ring):
                    yield self._collect(*underway.popleft())
                underway.append((slot, self._pool.submit(_decode, slot, arguments)))
            while underway:
                yield self._collect(*underway.popleft())
        except BrokenProcessPool:
            raise UnavailableError("A decoder was killed, perhaps for lack of memory.") from None
        finally:
            wait([future for _, future in underway])

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _collect(self, slot: int, future: Future[_Notice]) -> Any:
        content, sizes = future.result()
        buffers = [tensor_buffer([size], np.uint8) for size in sizes]
        for buffer, start in zip(buffers, accumulate(sizes, initial=0), strict=False):
            buffer[:] = self._ring[slot].span(start, len(buffer))
        return pickle.loads(content, buffers=buffers)


def _begin(function: Callable[..., Any], ring: list[Mailbox]) -> None:
    global _inherited
    _inherited = function, ring
    die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _decode(slot: int, arguments: tuple[Any, ...]) -> _Notice:
    (function, ring), buffers = _inherited, list[pickle.PickleBuffer]()
    content = pickle.dumps(function(*arguments), 5, buffer_callback=buffers.append)
    sizes = [len(buffer.raw()) for buffer in buffers]
    for buffer, start, size in zip(buffers, accumulate(sizes, initial=0), sizes, strict=False):
        ring[slot].span(start, size)[:] = buffer.raw()
    return content, sizes
