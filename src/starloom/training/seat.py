"""One worker's place among a job's."""

import socket
import time
from contextlib import suppress
from dataclasses import dataclass


@dataclass(frozen=True)
class Seat:
    rank: int
    size: int
    #: How many workers each pod or machine has. They have neighbouring ranks.
    local_size: int
    #: Where the workers meet.
    address: tuple[str, int]
    #: Listens there, on rank 0's machine.
    listener: socket.socket | None

    @property
    def local_rank(self) -> int:
        return self.rank % self.local_size

    @property
    def is_all_here(self) -> bool:
        return self.local_size == self.size

    def reach(self) -> tuple[str, int]:
        """Wait until the meeting place answers. Its pod may still be starting, and its name unknown."""
        while not self.is_all_here:
            with suppress(OSError), socket.create_connection(self.address, timeout=2) as connection:
                return connection.getpeername()[:2]  # type: ignore[no-any-return]
            time.sleep(0.05)
        return self.address
