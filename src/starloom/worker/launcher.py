"""Runs those of an attempt's workers that are on this machine or in this pod, and sees how they end.

The launcher does not need the server, so training outlives it.
"""

import math
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import filterfalse
from multiprocessing.connection import wait
from pathlib import Path
from typing import IO

from starloom.cluster.blame import STOPPED, describe_exit, judge
from starloom.cluster.environment import job_settings, process_settings
from starloom.home import write_private
from starloom.spec import code
from starloom.spec.access import Credentials
from starloom.spec.attempt_folder import AttemptFolder
from starloom.spec.pods import RENDEZVOUS_PORT
from starloom.spec.work import STOP_GRACE_SECONDS, Assignment, Ending, Failure, Outcome, Run
from starloom.training.processes import adopt_orphans, die_with_parent, signal_descendants
from starloom.training.seat import Seat

#: Importing TensorFlow on a busy machine is slow, and is not a stall.
_STARTUP_SECONDS = 300.0
_POLL_SECONDS = 0.05
#: How long the others get to end by themselves, so that the first to fail can be told from them.
_SETTLE_SECONDS = 0.5

#: What TensorFlow says on every start, whatever its log level. None of it is news.
_NOISE = re.compile(
    r"^\s*$|before absl::InitializeLog|oneDNN custom operations are on|failed call to cuInit"
    r"|=== Source Location Trace|cuda_status\.cc|Compiled cluster using XLA|Could not find cuda drivers"
)


@dataclass(frozen=True)
class Outside:
    """What a launcher has to do with the attempt's other pods, and with the server. By default, nothing."""

    pods: int = 1
    index: int = 0
    #: Of the first pod.
    host: str = ""
    stop_timeout: float = STOP_GRACE_SECONDS
    #: Called once the workers are forked, because a fork takes no other thread along.
    on_started: Callable[[], None] = lambda: None
    on_line: Callable[[str], None] = lambda _: None
    #: For how long no worker in another pod has got anything done.
    quiet_for: Callable[[], float] = lambda: math.inf


class Launcher:
    def __init__(
        self,
        folder: AttemptFolder,
        outside: Outside | None = None,
        *,
        lock: int | None = None,
        compiled: Path | None = None,
    ) -> None:
        """The log is this process's own output. `lock` is a descriptor that workers must not hold."""
        self._folder, self._outside, self._lock, self._compiled = folder, outside or Outside(), lock, compiled
        self._assignment = Assignment.model_validate_json(folder.assignment.read_bytes())
        self._secrets = list(folder.read_credentials().secrets())
        self._workers: dict[int, multiprocessing.context.ForkProcess] = {}
        self._relays: list[threading.Thread] = []
        self._log_lock = threading.Lock()

    def run(self) -> list[Ending]:
        signal.signal(signal.SIGTERM, lambda *_: self._folder.stop.touch())
        try:
            self._start()
            endings = self._watch()
        finally:
            for worker in self._workers.values():
                worker.kill()
                worker.join()
            signal_descendants(signal.SIGKILL)
            self._folder.clear()
        for relay in self._relays:
            relay.join(timeout=2)
        return endings

    def _start(self) -> None:
        """Workers are forked, and so have all that this process has imported."""
        adopt_orphans()
        code.unpack(self._assignment.code, self._folder.code)
        # A command may bring another TensorFlow, whose programs are not the pool's.
        compiled = None if isinstance(self._assignment.work, Run) else self._compiled
        os.environ.update(job_settings(self._assignment.resources, compiled))
        outside, size = self._outside, self._assignment.resources.workers
        local_size = size // outside.pods
        place = ("127.0.0.1", 0) if outside.pods == 1 else ("", RENDEZVOUS_PORT)
        with nullcontext() if outside.index else socket.create_server(place, backlog=1024) as listener:
            address = (
                listener.getsockname() if listener and outside.pods == 1 else (outside.host, RENDEZVOUS_PORT)
            )
            spare_port = _free_port() if outside.pods == 1 else RENDEZVOUS_PORT + 1
            for rank in range(outside.index * local_size, (outside.index + 1) * local_size):
                reading, writing = os.pipe()
                arguments = Seat(rank, size, local_size, address, listener, spare_port), writing, os.getpid()
                worker = multiprocessing.get_context("fork").Process(target=self._work, args=arguments)
                # A SIGTERM that came before the worker had let go of our handler would be lost.
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
                worker.start()
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
                self._workers[rank] = worker
                os.close(writing)
                output = open(reading, errors="replace")  # noqa: SIM115
                self._relays.append(threading.Thread(target=self._relay, args=(rank, output), daemon=True))
        for relay in self._relays:  # only now, because a fork takes no other thread along
            relay.start()
        outside.on_started()

    def _work(self, seat: Seat, output: int, launcher: int) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        die_with_parent()
        if os.getppid() != launcher:
            return
        if self._lock is not None:
            os.close(self._lock)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output, stream.fileno())
        os.close(output)

        from starloom.worker.rank import run

        run(self._folder, seat)

    def _relay(self, rank: int, output: IO[str]) -> None:
        for line in filterfalse(_NOISE.search, output):
            # A full disk must not block the worker on its pipe.
            with self._log_lock, suppress(OSError):
                self._outside.on_line(marked := f"[{rank}] {self._clean(line.rstrip())}")
                print(marked, flush=True)

    def _clean(self, text: str) -> str:
        """Without secrets, or the terminal codes that Keras puts in its messages."""
        text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text)
        text = re.sub(r"(?<=X-Amz-Signature=)[0-9a-f]+", "***", text)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def _watch(self) -> list[Ending]:
        stop_by, workers = None, self._workers.values()
        pulses, heard = None, time.monotonic()
        while not any(codes := [worker.exitcode for worker in workers]) and None in codes:
            now = time.monotonic()
            if stop_by is None and self._folder.stop.exists():
                stop_by = now + self._outside.stop_timeout
                self._signal(signal.SIGTERM)
            if stop_by and now > stop_by:
                break
            if (latest := [self._folder.last_pulse_of(rank) for rank in self._workers]) != pulses:
                pulses, heard = latest, now
            patience = max(self._assignment.resources.stall_timeout, 0 if all(latest) else _STARTUP_SECONDS)
            if now - heard > patience:
                if (quiet := self._outside.quiet_for()) >= patience:
                    return [self._ending(self._report_stall(patience))]
                heard = now - quiet
            wait([w.sentinel for w, code in zip(workers, codes, strict=True) if code is None], _POLL_SECONDS)
        for worker in workers:
            worker.join(_SETTLE_SECONDS / len(workers))
        return [*filter(None, map(self._ending_of, self._workers)), *[self._ending(STOPPED)] * bool(stop_by)]

    def _signal(self, number: int) -> None:
        for worker in self._workers.values():
            if worker.pid and worker.exitcode is None:
                os.kill(worker.pid, number)

    def _ending_of(self, rank: int) -> Ending | None:
        """None if it still runs, or has done its part. Rank 0 has the result."""
        code, path = self._workers[rank].exitcode, self._folder.outcome_of(rank)
        if path.exists():
            outcome, at = Outcome.model_validate_json(path.read_bytes()), path.stat().st_mtime
            if outcome.failure:
                return self._ending(outcome.failure, at)
            is_command = isinstance(self._assignment.work, Run)
            return None if rank else Ending(outcome=outcome, at=at, awaits_others=is_command)
        if code is None:
            return None
        killed = Failure(cause="crash", message=f"Worker {rank} {describe_exit(code)}.")
        return Ending(outcome=Outcome(failure=killed), at=time.time(), is_silent=True)

    def _ending(self, failure: Failure, at: float | None = None) -> Ending:
        failure = Failure(cause=failure.cause, message=self._clean(failure.message))
        return Ending(outcome=Outcome(failure=failure), at=at or time.time())

    def _report_stall(self, seconds: float) -> Failure:
        # A frozen process writes its stack only when it runs again.
        self._signal(signal.SIGUSR1)
        self._signal(signal.SIGCONT)
        time.sleep(1)
        message = f"No worker made progress for {seconds:g} s (resources.stall_timeout)."
        for rank in self._workers:
            path = self._folder.stack_of(rank)
            stack = path.read_text(errors="replace") if path.exists() else ""
            message += f"\n\nWorker {rank}:\n{stack.strip() or 'It did not answer.'}"
        return Failure(cause="stall", message=message)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def run_here(assignment: Assignment, credentials: Credentials, scratch: Path, log: IO[str]) -> Outcome:
    """Run an assignment without a server, and wait for it."""
    folder = AttemptFolder(scratch)
    folder.prepare(assignment, credentials)
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "starloom.worker.launcher", folder.path],
        env=os.environ | process_settings(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        errors="replace",
    ) as launcher:
        assert launcher.stdout
        try:
            log.writelines(launcher.stdout)
        except BaseException:
            launcher.kill()
            raise
        finally:
            folder.clear()
    if launcher.returncode:
        return Outcome(
            failure=Failure(cause="crash", message=f"The launcher {describe_exit(launcher.returncode)}.")
        )
    return Outcome.model_validate_json(folder.outcome.read_bytes())


def launch(folder: AttemptFolder, lock: int | None = None, compiled: Path | None = None) -> None:
    write_private(folder.pid, str(os.getpid()))
    endings = Launcher(folder, lock=lock, compiled=compiled).run()
    write_private(folder.outcome, judge(endings).model_dump_json())


if __name__ == "__main__":
    launch(AttemptFolder(Path(sys.argv[1])), next(map(int, sys.argv[2:]), None))
