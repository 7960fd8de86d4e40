"""Tying processes to those that start them, so that none is left running without an owner."""

import ctypes
import signal
from contextlib import suppress

import psutil

_SET_PDEATHSIG, _SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


def die_with_parent() -> None:
    """Or rather with the thread that forked this process."""
    _prctl(_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """They stay this process's descendants, whatever happens to their parents."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def signal_descendants(number: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
