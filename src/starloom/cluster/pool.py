"""The server's end of the warm pool: a process that has imported what workers need, and forks launchers."""

import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from starloom.cluster.environment import process_settings
from starloom.spec.access import environment_without_secrets


def spawn(module: str, argument: object, descriptor: int, **options: Any) -> subprocess.Popen[bytes]:
    """Start a launcher or a pool, which is given `argument` and `descriptor`, and outlives the caller."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", f"starloom.worker.{module}", str(argument), str(descriptor)],
        env=environment_without_secrets() | process_settings(),
        pass_fds=[descriptor],
        start_new_session=True,
        stdin=subprocess.DEVNULL,
        **options,
    )
    threading.Thread(target=process.wait, daemon=True).start()
    return process


class Pool:
    """The process ends when this end of its socket closes, and the launchers that it forked go on."""

    def __init__(self, root: Path) -> None:
        """`root` holds the attempts' folders."""
        self._root = root
        self._socket: socket.socket | None = None
        self._turn = threading.Lock()

    def warm_up(self) -> socket.socket:
        if self._socket is None:
            self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with theirs:
                spawn("pool", self._root, theirs.fileno(), cwd="/")
        return self._socket

    def launch(self, name: str, lock: IO[str], log: IO[str]) -> None:
        """The lock stays held while the request waits for the pool, and passes to the launcher."""
        request = [name.encode()], [lock.fileno(), log.fileno()]
        with self._turn:
            with suppress(ConnectionError):
                socket.send_fds(self.warm_up(), *request)
                return
            self.warm_up().close()
            self._socket = None
            socket.send_fds(self.warm_up(), *request)
