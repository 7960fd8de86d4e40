"""The entry point of one worker process."""

import ctypes
import faulthandler
import os
import signal
import socket
import sys
import threading
import traceback
from pathlib import Path
from typing import Literal

from starloom.errors import StarloomError, StoppedError, UnavailableError
from starloom.home import write_private
from starloom.spec.attempt_folder import AttemptFolder
from starloom.spec.work import Assignment, Failure, Outcome, Progress
from starloom.training.communicator import connect
from starloom.training.reporter import Reporter, log_to
from starloom.worker.jobs import Worker

_PR_SET_PDEATHSIG = 1


def main() -> None:
    folder = AttemptFolder(Path(sys.argv[1]))
    rank, rendezvous, launcher = map(int, sys.argv[2:])
    _die_with(launcher)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, folder.stack_of(rank).open("w"))
    log_to(sys.stdout)
    try:
        outcome = _work(folder, rank, socket.socket(fileno=rendezvous))
    except Exception as error:
        outcome = Outcome(failure=_explain(error, rank))
    write_private(folder.outcome_of(rank), outcome.model_dump_json())
    # Threads of Horovod, Arrow or the user's code could keep an orderly exit waiting.
    os._exit(1 if outcome.failure else 0)


def _die_with(launcher: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != launcher:
        sys.exit(1)


def _work(folder: AttemptFolder, rank: int, rendezvous: socket.socket) -> Outcome:
    assignment = Assignment.model_validate_json(folder.assignment.read_bytes())
    sys.path.insert(0, str(folder.code))
    sending = threading.Lock()

    def send(progress: Progress) -> None:
        with sending:
            folder.pulse_of(rank).touch()
            if rank == 0:
                write_private(folder.progress, progress.model_dump_json())

    resources = assignment.resources
    with connect(rank, resources.workers, rendezvous, shared_memory=resources.shared_memory) as team:
        return Outcome(result=Worker(assignment, folder.read_credentials, team, Reporter(rank, send)).run())


def _explain(error: Exception, rank: int) -> Failure:
    if not isinstance(error, StarloomError):
        traceback.print_exception(error)
        return Failure(cause="error", message=f"Worker {rank} raised {type(error).__name__}: {error}")
    cause: Literal["stopped", "crash", "input"] = "input"
    if isinstance(error, StoppedError | UnavailableError):
        cause = "stopped" if isinstance(error, StoppedError) else "crash"
    return Failure(cause=cause, message=str(error))


if __name__ == "__main__":
    main()
