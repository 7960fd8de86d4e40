"""Messages between workers on one machine, which Gloo would send through TCP at milliseconds each.

Each worker writes into a memory file of its own, and tells each peer through a pipe where its
message lies. Neither has a name in any folder, so a killed job leaves nothing behind, and a peer's
death shows as the end of its pipe.
"""

import mmap
import os
import struct
from typing import Any

import numpy as np

from starloom.errors import UnavailableError
from starloom.jit import Array

_NOTICE = struct.Struct("qq")


class Mailbox:
    """A memory file that grows as needed."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._bytes: Array = np.empty(0, np.uint8)

    def span(self, start: int, size: int) -> Array:
        if start + size > len(self._bytes):
            if start + size > os.fstat(self._descriptor).st_size:
                os.ftruncate(self._descriptor, 2 * (start + size))
            self._bytes = np.frombuffer(mmap.mmap(self._descriptor, 0), np.uint8)
        return self._bytes[start : start + size]


class SharedMemory:
    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._peers = [r for r in range(size) if r != rank]
        self._pipes = [os.pipe() for _ in range(size)]
        # Two files, used in turn. A worker writes to one again only after every peer has sent
        # its next message, by which time that peer has copied this one out.
        files = [os.memfd_create("starloom-mailbox") for _ in range(2)]
        self._turn = 0
        self._mailboxes = {rank: [Mailbox(file) for file in files]}
        self._notices: dict[int, int] = {}
        self.address = [os.getpid(), files, [reading for reading, _ in self._pipes]]

    def open(self, addresses: list[Any]) -> None:
        for peer in self._peers:
            pid, files, pipes = addresses[peer]
            self._mailboxes[peer] = [Mailbox(os.open(f"/proc/{pid}/fd/{file}", os.O_RDWR)) for file in files]
            self._notices[peer] = os.open(f"/proc/{pid}/fd/{pipes[self._rank]}", os.O_RDONLY)

    def alltoall(self, messages: list[list[Array]]) -> list[Array]:
        self._turn ^= 1
        start = 0
        for peer in self._peers:
            size = sum(map(len, messages[peer]))
            np.concatenate(messages[peer], out=self._mailboxes[self._rank][self._turn].span(start, size))
            os.write(self._pipes[peer][1], _NOTICE.pack(start, size))
            start += size
        received: list[Array] = [np.empty(0, np.uint8)] * len(messages)
        for peer in self._peers:
            notice = os.read(self._notices[peer], _NOTICE.size)
            if not notice:
                raise UnavailableError(f"Worker {peer} is gone.")
            received[peer] = self._mailboxes[peer][self._turn].span(*_NOTICE.unpack(notice)).copy()
        return received
