"""Runs one attempt's workers on this machine, and records how it ended.

The launcher does not need the server, so training outlives it.
"""

import ctypes
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import filterfalse
from multiprocessing.connection import wait
from pathlib import Path
from typing import IO

from starloom.cluster.environment import job_settings, process_settings
from starloom.home import write_private
from starloom.spec import code
from starloom.spec.access import Credentials
from starloom.spec.attempt_folder import AttemptFolder
from starloom.spec.work import STOP_GRACE_SECONDS, Assignment, Failure, Outcome

#: Importing TensorFlow on a busy machine is slow, and is not a stall.
_STARTUP_SECONDS = 300.0
_POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1
#: How long the others get to end by themselves, so that the first to fail can be told from them.
_SETTLE_SECONDS = 0.5

#: What TensorFlow says on every start, whatever its log level. None of it is news.
_NOISE = re.compile(
    r"^\s*$|before absl::InitializeLog|oneDNN custom operations are on|failed call to cuInit"
    r"|=== Source Location Trace|cuda_status\.cc|Compiled cluster using XLA|Could not find cuda drivers"
)


class Launcher:
    def __init__(self, folder: AttemptFolder, lock: int | None, compiled: Path | None) -> None:
        """The log is this process's own output. `lock` is a descriptor that workers must not hold."""
        self._folder, self._lock, self._compiled = folder, lock, compiled
        self._assignment = Assignment.model_validate_json(folder.assignment.read_bytes())
        self._secrets = list(folder.read_credentials().secrets())
        self._workers: list[multiprocessing.context.ForkProcess] = []
        self._relays: list[threading.Thread] = []
        self._log_lock = threading.Lock()

    def run(self) -> Outcome:
        try:
            self._start()
            signal.signal(signal.SIGTERM, lambda *_: self._folder.stop.touch())
            outcome = self._watch()
        finally:
            for worker in self._workers:
                worker.kill()
                worker.join()
            self._folder.credentials.unlink()
        for relay in self._relays:
            relay.join(timeout=2)
        if failure := outcome.failure:
            outcome = Outcome(failure=Failure(cause=failure.cause, message=self._clean(failure.message)))
        write_private(self._folder.outcome, outcome.model_dump_json())
        return outcome

    def _start(self) -> None:
        """Workers are forked, and so have all that this process has imported."""
        code.unpack(self._assignment.code, self._folder.code)
        os.environ.update(job_settings(self._assignment.resources, self._compiled))
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as rendezvous:
            for rank in range(self._assignment.resources.workers):
                reading, writing = os.pipe()
                arguments = rank, rendezvous, writing, os.getpid()
                self._workers.append(
                    multiprocessing.get_context("fork").Process(target=self._work, args=arguments)
                )
                self._workers[-1].start()
                os.close(writing)
                output = open(reading, errors="replace")  # noqa: SIM115
                self._relays.append(threading.Thread(target=self._relay, args=(rank, output), daemon=True))
        for relay in self._relays:  # only now, because a fork takes no other thread along
            relay.start()

    def _work(self, rank: int, rendezvous: socket.socket, output: int, launcher: int) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != launcher:
            return
        if self._lock is not None:
            os.close(self._lock)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output, stream.fileno())
        os.close(output)

        from starloom.worker.rank import run

        run(self._folder, rank, rendezvous)

    def _relay(self, rank: int, output: IO[str]) -> None:
        for line in filterfalse(_NOISE.search, output):
            # A full disk must not block the worker on its pipe.
            with self._log_lock, suppress(OSError):
                print(f"[{rank}] {self._clean(line.rstrip())}", flush=True)

    def _clean(self, text: str) -> str:
        """Without secrets, or the terminal codes that Keras puts in its messages."""
        text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text)
        text = re.sub(r"(?<=X-Amz-Signature=)[0-9a-f]+", "***", text)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def _watch(self) -> Outcome:
        stop_by = None
        pulses, heard = None, time.monotonic()
        while not any(codes := [worker.exitcode for worker in self._workers]):
            if None not in codes:
                return self._judge(asked_to_stop=False)
            now = time.monotonic()
            if stop_by is None and self._folder.stop.exists():
                stop_by = now + STOP_GRACE_SECONDS
                self._signal(signal.SIGTERM)
            if stop_by and now > stop_by:
                break
            if (latest := self._pulses()) != pulses:
                pulses, heard = latest, now
            patience = max(self._assignment.resources.stall_timeout, 0 if all(latest) else _STARTUP_SECONDS)
            if now - heard > patience:
                return self._report_stall(patience)
            running = [w.sentinel for w, code in zip(self._workers, codes, strict=True) if code is None]
            wait(running, _POLL_SECONDS)
        for worker in self._workers:
            worker.join(_SETTLE_SECONDS / len(self._workers))
        return self._judge(asked_to_stop=stop_by is not None)

    def _pulses(self) -> list[int]:
        paths = map(self._folder.pulse_of, range(len(self._workers)))
        return [path.stat().st_mtime_ns if path.exists() else 0 for path in paths]

    def _signal(self, number: int) -> None:
        for worker in self._workers:
            if worker.pid and worker.exitcode is None:
                os.kill(worker.pid, number)

    def _judge(self, *, asked_to_stop: bool) -> Outcome:
        """Name the cause, which is not that the other workers lost a peer."""
        paths = [self._folder.outcome_of(rank) for rank in range(len(self._workers))]
        written = sorted(filter(Path.exists, paths), key=lambda path: path.stat().st_mtime_ns)
        outcomes = {path: Outcome.model_validate_json(path.read_bytes()) for path in written}
        if (first := outcomes.get(paths[0])) and first.result:
            return first
        failures = [outcome.failure for outcome in outcomes.values() if outcome.failure]
        causes = [failure for failure in failures if failure.cause not in ("crash", "error")]
        if asked_to_stop:
            causes.append(Failure(cause="stopped", message="Stopped on request."))
        for rank, (worker, path) in enumerate(zip(self._workers, paths, strict=True)):
            if worker.exitcode is not None and path not in outcomes:
                causes.append(
                    Failure(cause="crash", message=f"Worker {rank} {_describe_exit(worker.exitcode)}.")
                )
        # Losing a peer, above all while they meet, can raise anything. A real error comes again.
        return Outcome(failure=[*causes, *sorted(failures, key=lambda failure: failure.cause == "crash")][0])

    def _report_stall(self, seconds: float) -> Outcome:
        # A frozen process writes its stack only when it runs again.
        self._signal(signal.SIGUSR1)
        self._signal(signal.SIGCONT)
        time.sleep(1)
        message = f"No worker made progress for {seconds:g} s (resources.stall_timeout)."
        for rank in range(len(self._workers)):
            path = self._folder.stack_of(rank)
            stack = path.read_text(errors="replace") if path.exists() else ""
            message += f"\n\nWorker {rank}:\n{stack.strip() or 'It did not answer.'}"
        return Outcome(failure=Failure(cause="stall", message=message))


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"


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
            folder.credentials.unlink(missing_ok=True)
    if launcher.returncode:
        return Outcome(
            failure=Failure(cause="crash", message=f"The launcher {_describe_exit(launcher.returncode)}.")
        )
    return Outcome.model_validate_json(folder.outcome.read_bytes())


def launch(folder: AttemptFolder, lock: int | None = None, compiled: Path | None = None) -> None:
    write_private(folder.pid, str(os.getpid()))
    Launcher(folder, lock, compiled).run()


if __name__ == "__main__":
    launch(AttemptFolder(Path(sys.argv[1])), next(map(int, sys.argv[2:]), None))
