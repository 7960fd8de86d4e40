"""What the servers share: daemons that log to a folder, and that can crash and come back."""

import subprocess
from abc import ABC, abstractmethod
from pathlib import Path

import httpx

from tests.support.processes import eventually, free_port

KEY_ID, SECRET, REGION = "test-key", "planted-secret-7Qx", "us-east-1"

_reserved_ports = set()


def reserve_port():
    """A free port that no other server here has, not even one that is stopped or has yet to start."""
    while (port := free_port()) in _reserved_ports:
        pass
    _reserved_ports.add(port)
    return port


def http_get(url):
    # Everything is plain HTTP, and loading the certificates would cost more than each request.
    return httpx.get(url, trust_env=False, verify=False)


class Server(ABC):
    """Serves for the length of a `with` block, and keeps its data and its logs in `folder`."""

    def __init__(self, folder):
        self.folder = Path(folder).resolve()
        self._daemons = {}
        self._environment = None

    def __enter__(self):
        (self.folder / "logs").mkdir(parents=True, exist_ok=True)
        try:
            self._create()
            self.start()
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, *_):
        self._close()

    def start(self):
        """Returns once the server answers, at the same addresses and with the same data as before."""
        if not self._daemons:
            self._start()

    def stop(self):
        """A crash: no daemon gets to finish a request or to flush anything."""
        for daemon in self._daemons.values():
            daemon.kill()
        for daemon in self._daemons.values():
            daemon.wait()
        self._daemons.clear()

    def restart(self):
        self.stop()
        self.start()

    @abstractmethod
    def _create(self):
        """Prepares the folder, once."""

    @abstractmethod
    def _start(self):
        """Starts the daemons and waits until they serve."""

    def _close(self):
        self.stop()

    def _log(self, name):
        return self.folder / "logs" / f"{name}.log"

    def _spawn(self, name, *command, **options):
        with self._log(name).open("ab") as log:
            return subprocess.Popen(
                command, env=self._environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options
            )

    def _start_daemon(self, name, *command, **options):
        self._daemons[name] = self._spawn(name, *command, **options)

    def _run(self, *command):
        done = subprocess.run(
            command, env=self._environment, capture_output=True, text=True, timeout=120, check=False
        )
        if done.returncode != 0:
            raise RuntimeError(f"`{' '.join(map(str, command))}` failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def _wait_until(self, condition):
        """Gives up as soon as a daemon dies, and shows what that daemon said last."""

        def holds():
            for name, daemon in self._daemons.items():
                if daemon.poll() is not None:
                    ending = self._log(name).read_text(errors="replace")[-3000:]
                    raise RuntimeError(f"{name} exited with {daemon.returncode}. Its log ends:\n{ending}")
            return condition()

        try:
            eventually(holds, ignoring=httpx.TransportError)
        except AssertionError as error:
            error.add_note(f"The logs are in {self.folder / 'logs'}.")
            raise
