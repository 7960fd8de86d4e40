"""Leaving on a signal, and taking one's child processes along."""

import signal
import subprocess
from collections.abc import Iterable
from contextlib import suppress

import psutil

_GRACE_SECONDS = 15


def interrupt_on_signals() -> None:
    """Make a closed terminal or a `kill` take the same way out as Ctrl-C."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


def stop_trees(processes: Iterable[subprocess.Popen[bytes]]) -> None:
    """Ask each process to end, and kill whatever is left of it and its descendants."""
    everything = []
    for process in processes:
        if process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                root = psutil.Process(process.pid)
                everything += [root, *root.children(recursive=True)]
                root.terminate()
    for survivor in psutil.wait_procs(everything, _GRACE_SECONDS)[1]:
        with suppress(psutil.NoSuchProcess):
            survivor.kill()
