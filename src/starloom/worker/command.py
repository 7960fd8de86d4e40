"""A worker that runs a user's command: it mounts, restores, saves and reports on the command's behalf."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

import starloom
from starloom.cluster.blame import describe_exit
from starloom.errors import CommandError, SpecError, StoppedError
from starloom.spec.attempt_folder import AttemptFolder
from starloom.spec.manifest import CheckpointRef, Position
from starloom.spec.work import Result, Run
from starloom.storage import folders
from starloom.storage.checkpoints import Checkpoint
from starloom.storage.folder import FolderStore
from starloom.training import gpu
from starloom.training.communicator import hosting
from starloom.training.processes import adopt_orphans, die_with_parent, signal_descendants
from starloom.training.seat import Seat
from starloom.worker.reports import Pipe, Reports
from starloom.worker.site import Site

_POLL_SECONDS, _LOG_SECONDS = 0.02, 2.0
_MOST_RESULT_BYTES, _MOST_METRICS = 2**20, 10_000


class Command:
    """`starloom.job` is the other side of the desk, a folder through which the two talk."""

    def __init__(self, site: Site, work: Run, folder: AttemptFolder, seat: Seat) -> None:
        self._site, self._work, self._folder, self._seat = site, work, folder, seat
        self._reporter, self._checkpointer = site.reporter, site.checkpointer(work.spec.checkpoints.every)
        self._desk = site.scratch / f"desk-{seat.rank}"
        self._desk.mkdir(parents=True)
        self._pipe, self._reports = Pipe(self._desk / "reports"), Reports(site.reporter.journal)
        self._kept: CheckpointRef | None = None
        self._position = Position()
        self._is_stopping, self._last_line = False, ""
        self._heard, self._said, self._spent = 0, (0.0, ""), dict[str, float]()

    def run(self) -> Result:
        adopt_orphans()
        with hosting(self._seat):
            process = self._start(self._prepare())
            try:
                self._watch(process)
            finally:
                signal_descendants(signal.SIGKILL)
        return Result(checkpoint=self._kept, metrics=self._position.metrics, value=self._read("value"))

    def _prepare(self) -> dict[str, str]:
        """Gives the command's environment."""
        site, spec = self._site, self._work.spec
        for name, snapshot in self._work.inputs.items():
            site.mount(snapshot, name, spec.inputs[name])
        with self._reporter.timing("checkpoints"):
            restored = site.once("restored", self._restore)
        own = {"STARLOOM_DESK": self._desk, "STARLOOM_INPUTS": site.scratch / "inputs"}
        if (restored / "ref").exists():
            self._kept = CheckpointRef.model_validate_json((restored / "ref").read_bytes())
            self._position = Checkpoint(site.own_stores, self._kept).manifest.position
            self._reports.count = self._position.offset
            self._reporter.say(f"Resuming from {self._kept.url}")
            own["STARLOOM_RESTORED"] = restored / "files"
        given = {
            "OMP_NUM_THREADS": os.environ["TF_NUM_INTRAOP_THREADS"],
            **os.environ,
            **self._seat.variables(),
        }
        given["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), given.get("PATH", os.defpath)])
        given |= spec.env
        # So that another environment's Python finds `starloom.job`, and nothing else of ours.
        library = site.once("library", _link_package)
        paths = self._folder.code, given.get("PYTHONPATH"), library
        given["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
        return given | {name: str(path) for name, path in own.items()}

    def _restore(self, folder: Path) -> None:
        def load(checkpoint: Checkpoint) -> None:
            shutil.rmtree(folder / "files", ignore_errors=True)
            (folder / "files").mkdir()
            folders.unpack(checkpoint, FolderStore(0), str(folder / "files"), self._reporter.pulse)

        folder.mkdir()
        if found := self._checkpointer.restore(self._site.assignment.resume, load):
            (folder / "ref").write_text(found.ref.model_dump_json())

    def _start(self, environment: dict[str, str]) -> "subprocess.Popen[str]":
        # Until here there was nothing to save, and SIGTERM ended the process at once.
        signal.signal(signal.SIGTERM, self._stop)
        signal.signal(signal.SIGUSR1, self._show_stacks)
        self._reporter.begin("running")
        command = self._work.spec.command
        try:
            process = subprocess.Popen(
                command,
                cwd=self._folder.code,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                preexec_fn=die_with_parent,
            )
        except (OSError, ValueError) as error:
            raise SpecError(f'command: "{command[0]}" cannot be run on the workers: {error}') from None
        self._relay = threading.Thread(target=self._copy_output, args=(process.stdout,), daemon=True)
        self._relay.start()
        return process

    def _copy_output(self, output: IO[str]) -> None:
        for line in output:
            sys.stdout.write(line)
            self._last_line = line.strip() or self._last_line
            self._reporter.pulse()

    def _watch(self, process: "subprocess.Popen[str]") -> None:
        while (code := process.poll()) is None and not (self._desk / f"error-{process.pid}").exists():
            self._tend()
            time.sleep(_POLL_SECONDS)
        # A shell may have left on SIGTERM before the program that it started has saved.
        while self._is_stopping and self._relay.is_alive() and code is not None:
            self._tend()
            self._relay.join(_POLL_SECONDS)
        self._take_reports()
        if self._is_stopping:  # then even an exit with 0 may not mean that it has finished
            raise StoppedError("Stopped on request.")
        if code == -signal.SIGKILL:
            os.kill(os.getpid(), signal.SIGKILL)  # which is a crash, and is tried again
        signal_descendants(signal.SIGKILL)
        self._relay.join(1)
        if error := self._read(f"error-{process.pid}"):
            raise CommandError(f"Worker {self._seat.rank} raised {error}")
        if code:
            words = f" Its last line was: {self._last_line[:500]}" if self._last_line else ""
            raise CommandError(f"The command of worker {self._seat.rank} {describe_exit(code)}.{words}")
        self._tend()

    def _tend(self) -> None:
        is_saved = (self._desk / "saved").exists()  # asked first, so that its metrics are read too
        if self._heard != (changed := self._desk.stat().st_mtime_ns) or is_saved:
            self._heard = changed
            self._reporter.pulse()
        self._take_reports()
        if is_saved:
            self._save()
        elif self._checkpointer.is_due() and not (self._desk / "due").exists():
            (self._desk / "due").touch()

    def _take_reports(self) -> None:
        reporter, reports = self._reporter, self._reports
        for line in self._pipe.lines():
            with suppress(ValueError):  # two processes wrote long lines at once
                reports.hear(line)
            reporter.pulse()
        if len(reports.latest) > _MOST_METRICS:
            raise CommandError(
                f"Worker {self._seat.rank} reported over {_MOST_METRICS:,} names. Show a table."
            )
        news = {"metrics": self._position.metrics | reports.latest, "offset": reports.count}
        self._position = self._position.model_copy(update=news)
        reporter.notes["metrics"] = self._position.metrics
        for activity, seconds in (self._read("seconds") or {}).items():
            reporter.seconds[activity] += seconds - self._spent.get(activity, 0)
            self._spent[activity] = seconds
        figures = ", ".join(
            f"{name} {'nan' if v is None else f'{v:.5g}'}" for name, v in reports.latest.items()
        )
        if figures != self._said[1] and time.monotonic() - self._said[0] >= _LOG_SECONDS:
            self._said = time.monotonic(), figures
            reporter.say(f"Reported {figures}")
            self._judge_transport()

    def _judge_transport(self) -> None:
        """By its first report, a command has used NCCL if it ever will."""
        resources, log = self._site.assignment.resources, self._folder.nccl_log_of(self._seat.rank)
        if log.exists() and (found := gpu.transports_in(log.read_text(errors="replace"))):
            self._reporter.notes["transport"] = gpu.judge_transport(
                found, is_one_pod=self._seat.is_all_here, is_gdr_required=resources.gdr == "required"
            )

    def _save(self) -> None:
        saved, self._position = (
            self._desk / "saved",
            self._position.model_copy(update={"step": self._position.step + 1}),
        )
        with self._reporter.timing("checkpoints"):
            self._kept = self._checkpointer.save(self._position, lambda _: folders.pieces_of(saved))
        if self._is_stopping:
            raise StoppedError("Stopped on request, after saving.")
        (self._desk / "due").unlink(missing_ok=True)
        shutil.rmtree(saved.rename(self._desk / "stored"))

    def _stop(self, *_: object) -> None:
        """Worker 0 cannot reach its next checkpoint without the others, so they need not have asked."""
        self._is_stopping = True
        (self._desk / "stop").touch()
        if not any(self._desk.glob("stack-*" if self._seat.rank else "patient")):
            signal_descendants(signal.SIGTERM)

    def _show_stacks(self, *_: object) -> None:
        paths = {p: self._desk / f"stack-{p.pid}" for p in psutil.Process().children(recursive=True)}
        listening = {process: path for process, path in paths.items() if path.exists()}
        for process in listening:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGUSR1)
                process.resume()
        time.sleep(0.3)
        stacks = "".join(path.read_text(errors="replace") for path in listening.values())
        self._folder.stack_of(self._seat.rank).write_text(
            f"Its command neither printed nor reported. Its last line was: {self._last_line[:500]}\n{stacks}"
        )

    def _read(self, name: str) -> Any:
        if not (path := self._desk / name).exists():
            return None
        if path.stat().st_size > _MOST_RESULT_BYTES:
            raise CommandError(
                f"The {name} of worker {self._seat.rank} is over 1 MiB of JSON. Save it instead."
            )
        return json.loads(path.read_bytes())


def _link_package(folder: Path) -> None:
    folder.mkdir()
    (folder / "starloom").symlink_to(Path(starloom.__file__).parent)
