"""Runs one attempt's workers on this machine, and records how it ended.

The launcher does not need the server, so training outlives it.
"""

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
from pathlib import Path
from typing import IO

from starloom.home import write_private
from starloom.spec import code
from starloom.spec.access import Credentials
from starloom.spec.attempt_folder import AttemptFolder
from starloom.spec.work import STOP_GRACE_SECONDS, Assignment, Failure, Outcome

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


def worker_environment(assignment: Assignment) -> dict[str, str]:
    """Settings that libraries read when they are imported."""
    resources = assignment.resources
    threads = resources.threads or max(1, len(os.sched_getaffinity(0)) // resources.workers)
    defaults = {
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "HOROVOD_LOG_LEVEL": "fatal",
        "XLA_FLAGS": "--xla_cpu_prefer_vector_width=512",
        # A step frees and allocates the same few megabytes. Keep them, and spare the page faults.
        "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
        "MALLOC_TRIM_THRESHOLD_": str(512 * 2**20),
        "MALLOC_TOP_PAD_": str(64 * 2**20),
        "ARROW_DEFAULT_MEMORY_POOL": "system",
    }
    required = {
        "CUDA_VISIBLE_DEVICES": "",
        "KERAS_BACKEND": "tensorflow",
        "TF_NUM_INTRAOP_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
        # A model that iterates over a set must build the same layers on every worker.
        "PYTHONHASHSEED": "0",
    }
    return defaults | dict(os.environ) | required


class Launcher:
    def __init__(self, folder: AttemptFolder, log: IO[str]) -> None:
        self._folder, self._log = folder, log
        self._assignment = Assignment.model_validate_json(folder.assignment.read_bytes())
        self._secrets = list(folder.read_credentials().secrets())
        self._workers: list[subprocess.Popen[str]] = []
        self._relays: list[threading.Thread] = []
        self._log_lock = threading.Lock()

    def run(self) -> Outcome:
        try:
            self._start()
            outcome = self._watch()
        finally:
            for worker in self._workers:
                worker.kill()
                worker.wait()
            self._folder.credentials.unlink()
        for relay in self._relays:
            relay.join(timeout=2)
        if failure := outcome.failure:
            outcome = Outcome(failure=Failure(cause=failure.cause, message=self._clean(failure.message)))
        write_private(self._folder.outcome, outcome.model_dump_json())
        return outcome

    def _start(self) -> None:
        code.unpack(self._assignment.code, self._folder.code)
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as rendezvous:
            for rank in range(self._assignment.resources.workers):
                arguments = self._folder.path, rank, rendezvous.fileno(), os.getpid()
                worker = subprocess.Popen(
                    [sys.executable, "-P", "-m", "starloom.worker.rank", *map(str, arguments)],
                    env=worker_environment(self._assignment),
                    pass_fds=[rendezvous.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    errors="replace",
                )
                self._workers.append(worker)
                self._relays.append(
                    threading.Thread(target=self._relay, args=(rank, worker.stdout), daemon=True)
                )
                self._relays[-1].start()

    def _relay(self, rank: int, output: IO[str]) -> None:
        for line in filterfalse(_NOISE.search, output):
            # A full disk must not block the worker on its pipe.
            with self._log_lock, suppress(OSError):
                print(f"[{rank}] {self._clean(line.rstrip())}", file=self._log, flush=True)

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
        while not any(codes := [worker.poll() for worker in self._workers]):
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
            time.sleep(_POLL_SECONDS)
        for worker in self._workers:
            with suppress(subprocess.TimeoutExpired):
                worker.wait(_SETTLE_SECONDS / len(self._workers))
        return self._judge(asked_to_stop=stop_by is not None)

    def _pulses(self) -> list[int]:
        paths = map(self._folder.pulse_of, range(len(self._workers)))
        return [path.stat().st_mtime_ns if path.exists() else 0 for path in paths]

    def _signal(self, number: int) -> None:
        for worker in self._workers:
            worker.send_signal(number)

    def _judge(self, *, asked_to_stop: bool) -> Outcome:
        """Name the cause, which is not that the other workers lost a peer."""
        paths = [self._folder.outcome_of(rank) for rank in range(len(self._workers))]
        written = sorted(filter(Path.exists, paths), key=lambda path: path.stat().st_mtime_ns)
        outcomes = {path: Outcome.model_validate_json(path.read_bytes()) for path in written}
        if (first := outcomes.get(paths[0])) and first.result:
            return first
        failures = [outcome.failure for outcome in outcomes.values() if outcome.failure]
        causes = [failure for failure in failures if failure.cause != "crash"]
        if asked_to_stop:
            causes.append(Failure(cause="stopped", message="Stopped on request."))
        for rank, (worker, path) in enumerate(zip(self._workers, paths, strict=True)):
            if worker.returncode is not None and path not in outcomes:
                causes.append(
                    Failure(cause="crash", message=f"Worker {rank} {_describe_exit(worker.returncode)}.")
                )
        return Outcome(failure=[*causes, *failures][0])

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
    return Launcher(folder, log).run()


def main() -> None:
    folder = AttemptFolder(Path(sys.argv[1]))
    signal.signal(signal.SIGTERM, lambda *_: folder.stop.touch())
    with folder.log.open("a", encoding="utf-8") as log:
        Launcher(folder, log).run()


if __name__ == "__main__":
    main()
