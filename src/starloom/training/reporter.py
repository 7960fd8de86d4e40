"""How a worker shows that it is alive, how far it has come and where its time goes."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, TypeVar

from starloom.spec.work import Progress
from starloom.training.journal import Journal

T = TypeVar("T")

log = logging.getLogger(__name__)

_PULSE_SECONDS = 0.25
_LOG_SECONDS = 10.0


def log_to(stream: IO[str]) -> None:
    log.addHandler(logging.StreamHandler(stream))
    log.setLevel(logging.INFO)
    log.propagate = False


class Reporter:
    def __init__(self, rank: int, send: Callable[[Progress], None], journal: Journal | None = None) -> None:
        """Only worker 0 has a journal."""
        self._rank, self._send, self.journal = rank, send, journal
        self._progress = Progress(phase="starting")
        self._sent = 0.0
        self._logged = self._phase_began = time.monotonic()
        self._phase_start = 0
        self._began = time.perf_counter()
        self.checkpoints = 0
        #: Further fields of the progress, which any thread may set.
        self.notes: dict[str, object] = {}
        self.seconds: dict[str, float] = defaultdict(float)

    def begin(self, phase: str, total: int = 0, done: int = 0) -> None:
        self._progress = Progress(phase=phase, total=total, done=done)
        self._phase_began, self._phase_start = time.monotonic(), done
        self.pulse(now=True)

    def advance(self, done: int, loss: float | None = None) -> None:
        now = time.monotonic()
        speed = (done - self._phase_start) / (now - self._phase_began)
        progress = Progress(
            phase=self._progress.phase,
            total=self._progress.total,
            done=done,
            loss=loss,
            samples_per_second=speed,
        )
        self._progress = progress
        self.pulse()
        if now - self._logged >= _LOG_SECONDS:
            self._logged = now
            detail = "" if loss is None else f", loss {loss:.5f}"
            of = f" of {progress.total:,}" if progress.total else ""
            self.say(f"{progress.phase}: {done:,}{of}, {speed:,.0f} a second{detail}")

    def pulse(self, *, now: bool = False) -> None:
        """Say that work is getting done. A job in which no worker says so has stalled."""
        if now or time.monotonic() - self._sent >= _PULSE_SECONDS:
            self._sent = time.monotonic()
            own = {"checkpoints": self.checkpoints, "seconds": dict(self.seconds), "shares": self.shares()}
            self._send(self._progress.model_copy(update=self.notes | own))

    def say(self, message: str) -> None:
        """Log something that every worker knows, once."""
        if self._rank == 0:
            log.info(message)

    def tell(self, message: str) -> None:
        """Log something that only this worker knows."""
        log.info(message)

    def shares(self) -> dict[str, float]:
        """Of the time since the start, less that of loading a model. What is not a wait is compute."""
        spent = dict(self.seconds)
        whole = time.perf_counter() - self._began - spent.get("loading", 0)
        waits = {name: spent.get(name, 0) for name in ("input", "communication", "checkpoints")}
        waits["input"] += spent.get("scanning", 0)
        waits["compute"] = max(0, whole - sum(waits.values()))
        return {name: round(seconds / sum(waits.values()), 3) for name, seconds in waits.items()}

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Time that is counted within it, as anything, is not counted again."""
        began = time.perf_counter() - sum(self.seconds.values())
        try:
            yield
        finally:
            self.seconds[activity] += time.perf_counter() - sum(self.seconds.values()) - began

    def waiting(self, activity: str, items: Iterable[T]) -> Iterator[T]:
        """Yield `items`, timing the wait for each."""
        began = time.perf_counter()
        for item in items:
            self.seconds[activity] += time.perf_counter() - began
            yield item
            began = time.perf_counter()
