"""The entry point of one worker process."""

import faulthandler
import os
import signal
import sys
import threading
import traceback

from starloom import job
from starloom.errors import BrokenError, CommandError, StarloomError, StoppedError, UnavailableError
from starloom.home import write_private
from starloom.spec.attempt_folder import AttemptFolder
from starloom.spec.work import Assignment, Cause, Failure, Outcome, Progress, Run, TrainSupervised
from starloom.storage.stores import Stores
from starloom.training import gpu
from starloom.training.communicator import Communicator, connect
from starloom.training.journal import Journal
from starloom.training.reporter import Reporter, log_to
from starloom.training.seat import Seat
from starloom.worker.command import Command
from starloom.worker.jobs import run_job, with_times
from starloom.worker.reports import Reports
from starloom.worker.site import Site

#: How long a journal may take to close: after a success, and when others wait for this worker to be gone.
_CLOSING_SECONDS, _HURRIED_SECONDS = 60.0, 3.0

_CAUSES: dict[type, Cause] = {
    StoppedError: "stopped",
    UnavailableError: "crash",
    BrokenError: "check",
    CommandError: "error",
}


def run(folder: AttemptFolder, seat: Seat) -> None:
    rank = seat.rank
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, folder.stack_of(rank).open("w"))
    log_to(sys.stdout)
    assignment = Assignment.model_validate_json(folder.assignment.read_bytes())
    stores = Stores(folder.read_credentials().stores, patience=0)
    journal = None if rank else Journal(stores.at, assignment.folder, assignment.attempt)
    try:
        outcome = _work(folder, seat, assignment, journal)
    except Exception as error:
        outcome = Outcome(failure=_explain(error, rank))
    write_private(folder.outcome_of(rank), outcome.model_dump_json())
    if journal:  # only now, because the worker whose outcome is the first takes the blame
        journal.close(_HURRIED_SECONDS if outcome.failure else _CLOSING_SECONDS)
    # Threads of Horovod, Arrow or the user's code could keep an orderly exit waiting.
    # A failure makes the launcher end the others, and worker 0 may still be saving.
    os._exit(bool(outcome.failure and not (rank and outcome.failure.cause == "stopped")))


def _work(folder: AttemptFolder, seat: Seat, assignment: Assignment, journal: Journal | None) -> Outcome:
    sys.path.insert(0, str(folder.code))
    job.rank, job.size, job.local_rank = seat.rank, seat.size, seat.local_rank
    sending = threading.Lock()

    def send(progress: Progress) -> None:
        with sending:
            folder.pulse_of(seat.rank).touch()
            if seat.rank == 0:
                write_private(folder.progress, progress.model_dump_json())

    resources = assignment.resources
    nccl_log = folder.nccl_log_of(seat.rank)
    if resources.gpu:
        gpu.allow_pinning(is_gdr_required=resources.gdr == "required")
        gpu.log_nccl_to(nccl_log)
    if isinstance(work := assignment.work, Run):
        reporter = Reporter(seat.rank, send, journal)
        site = Site(assignment, folder.read_credentials, Communicator(), reporter, folder.scratch)
        return Outcome(result=with_times(Command(site, work, folder, seat).run(), reporter))
    if resources.gpu:
        gpu.choose_gpu(seat.local_rank)
    gradients = work.spec.communication if isinstance(work, TrainSupervised) else None
    with connect(
        seat, shared_memory=resources.shared_memory, gpu=bool(resources.gpu), gradients=gradients
    ) as team:
        if resources.gpu and team.size > 1:
            # By now they have exchanged, for which NCCL opened its channels.
            own = gpu.transports_in(nccl_log.read_text(errors="replace") if nccl_log.exists() else "")
            found = (transport for each in team.gather(sorted(own)) for transport in each)
            team.medium = gpu.judge_transport(
                found, is_one_pod=seat.is_all_here, is_gdr_required=resources.gdr == "required"
            )
        job.on_telling.append(Reports(journal).hear)
        reporter = Reporter(seat.rank, send, journal)
        reporter.notes["transport"] = team.medium
        return Outcome(result=run_job(assignment, folder.read_credentials, team, reporter, folder.scratch))


def _explain(error: Exception, rank: int) -> Failure:
    if not isinstance(error, StarloomError):
        traceback.print_exception(error)
        return Failure(cause="error", message=f"Worker {rank} raised {type(error).__name__}: {error}")
    return Failure(cause=_CAUSES.get(type(error), "input"), message=str(error))
