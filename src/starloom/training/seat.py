"""One worker's place among a job's."""

import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Self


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
    #: Is free there, for the store of torch.distributed.
    spare_port: int = 0

    @classmethod
    def from_variables(cls) -> Self:
        """That of a command which was started with `variables`. Any other is alone."""
        given = os.environ.get
        address = given("HOROVOD_GLOO_RENDEZVOUS_ADDR", ""), int(given("HOROVOD_GLOO_RENDEZVOUS_PORT", 0))
        sizes = int(given("WORLD_SIZE", 1)), int(given("LOCAL_WORLD_SIZE", 1))
        return cls(int(given("RANK", 0)), *sizes, address, None, int(given("MASTER_PORT", 0)))

    @property
    def local_rank(self) -> int:
        return self.rank % self.local_size

    @property
    def is_all_here(self) -> bool:
        return self.local_size == self.size

    def variables(self) -> dict[str, str]:
        """What `horovodrun` and `torchrun` would set."""
        (host, port), pod = self._reach(), self.rank // self.local_size
        interface = "lo" if self.is_all_here else "eth0"
        found = {
            "HOROVOD_HOSTNAME": f"pod-{pod}",
            "HOROVOD_RANK": self.rank,
            "HOROVOD_SIZE": self.size,
            "HOROVOD_LOCAL_RANK": self.local_rank,
            "HOROVOD_LOCAL_SIZE": self.local_size,
            "HOROVOD_CROSS_RANK": pod,
            "HOROVOD_CROSS_SIZE": self.size // self.local_size,
            "HOROVOD_CONTROLLER": "gloo",
            "HOROVOD_CPU_OPERATIONS": "gloo",
            "HOROVOD_GLOO_IFACE": interface,
            "HOROVOD_GLOO_RENDEZVOUS_ADDR": host,
            "HOROVOD_GLOO_RENDEZVOUS_PORT": port,
            "HOROVOD_GLOO_TIMEOUT_SECONDS": 7 * 86400,  # the launcher notices stalls
            "RANK": self.rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": self.local_size,
            "GROUP_RANK": pod,
            "MASTER_ADDR": host,
            "MASTER_PORT": self.spare_port,
            "GLOO_SOCKET_IFNAME": interface,
        }
        return {name: str(value) for name, value in found.items()}

    def _reach(self) -> tuple[str, int]:
        """Wait until the meeting place answers. Its pod may still be starting, and its name unknown."""
        while not self.is_all_here:
            with suppress(OSError), socket.create_connection(self.address, timeout=2) as connection:
                return connection.getpeername()[:2]  # type: ignore[no-any-return]
            time.sleep(0.05)
        return self.address
