"""Carries a pod's progress and log to the store, and renewed links back."""

import math
import sys
import threading
import time
from collections import deque
from contextlib import suppress

from starloom.cluster.channel import Channel
from starloom.errors import StarloomError
from starloom.spec.attempt_folder import AttemptFolder
from starloom.spec.pods import Report, Ticket
from starloom.spec.work import Ending, Progress

#: A new checkpoint or phase is reported at once, other news after a while, and a mere pulse more rarely.
_LOOK_SECONDS, _NEWS_SECONDS, _PULSE_SECONDS = 0.05, 1.0, 10.0
_LINKS_SECONDS = 60.0
#: While the store is away, the oldest lines make way.
_LINES_KEPT = 100_000
_PAGE_LINES = 5000


class Courier:
    def __init__(
        self, channel: Channel, folder: AttemptFolder, ticket: Ticket, index: int, workers: int
    ) -> None:
        self._channel, self._folder, self._ticket, self._index = channel, folder, ticket, index
        self._ranks = range(index * workers // ticket.pods, (index + 1) * workers // ticket.pods)
        self._lines: deque[str] = deque(maxlen=_LINES_KEPT)
        self._page: list[str] = []
        self._pages, self._began = 0, time.time()
        self._sent, self._sent_at, self._linked_at = Report(), 0.0, 0.0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, name="courier", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def add_line(self, line: str) -> None:
        self._lines.append(line)

    def finish(self, endings: list[Ending]) -> None:
        self._done.set()
        self._thread.join()
        self._send(self._look().model_copy(update={"endings": endings}))

    def fetch_links(self) -> None:
        if self._ticket.has_links and (links := self._channel.links.read()):
            self._folder.write_credentials(self._ticket.credentials.model_copy(update={"links": links}))
        self._linked_at = time.monotonic()

    def others_quiet_for(self) -> float:
        """A pod that has not started is the server's concern, and so is a store that does not answer."""
        with suppress(StarloomError):
            reports = [self._channel.report(i).read() for i in range(self._ticket.pods) if i != self._index]
            # What a pod says of its pulse may be behind by as long as it waits between reports.
            return min(
                (max(0, time.time() - report.pulse - _PULSE_SECONDS) if report else 0 for report in reports),
                default=math.inf,
            )
        return 0

    def _run(self) -> None:
        while not self._done.wait(_LOOK_SECONDS):
            try:
                if self._is_due(report := self._look()):
                    self._send(report)
                if time.monotonic() - self._linked_at > _LINKS_SECONDS:
                    self.fetch_links()
            except StarloomError as error:
                print(f"The server cannot be told how it goes: {error}", file=sys.stderr)
                self._done.wait(_NEWS_SECONDS)

    def _look(self) -> Report:
        progress = None
        with suppress(FileNotFoundError):
            progress = Progress.model_validate_json(self._folder.progress.read_bytes())
        return Report(
            progress=progress, pulse=max(self._began, *map(self._folder.last_pulse_of, self._ranks))
        )

    def _is_due(self, report: Report) -> bool:
        new, old, waited = report.progress, self._sent.progress, time.monotonic() - self._sent_at
        if new and (not old or (new.checkpoints, new.phase) != (old.checkpoints, old.phase)):
            return True
        if new != old or self._lines or self._page:
            return waited >= _NEWS_SECONDS
        return report.pulse != self._sent.pulse and waited >= _PULSE_SECONDS

    def _send(self, report: Report) -> None:
        for _ in range(math.ceil(len(self._lines) / _PAGE_LINES) + bool(self._page)):
            self._page = self._page or [
                self._lines.popleft() for _ in range(min(len(self._lines), _PAGE_LINES))
            ]
            self._channel.page(self._index, self._pages).write(self._page)
            self._page, self._pages = [], self._pages + 1
        self._channel.report(self._index).write(report.model_copy(update={"pages": self._pages}))
        self._sent, self._sent_at = report, time.monotonic()
