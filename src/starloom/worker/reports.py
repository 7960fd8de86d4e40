"""A worker's end of `starloom.job.report`, `table` and `image`."""

import json
import math
import os
import select
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from starloom.spec.events import Exhibit
from starloom.spec.gate import Metrics
from starloom.training.journal import Journal

#: So that a command which never stops reporting is still saved and stopped.
_READS_AT_ONCE = 64


@dataclass
class Reports:
    journal: Journal | None
    #: Of this attempt's reports, and those up to the checkpoint that it resumed from.
    count: int = 0
    latest: Metrics = field(default_factory=dict)

    def hear(self, line: bytes) -> None:
        if "metrics" in (message := json.loads(line)):
            self.count += 1
            self.latest |= {name: v if math.isfinite(v) else None for name, v in message["metrics"].items()}
            if self.journal:
                step = self.count if message["step"] is None else message["step"]
                self.journal.note(step, message["metrics"], message["at"])
        elif self.journal:
            self.journal.show(Exhibit.model_validate_json(line))


class Pipe:
    """Unlike a file, it does not grow, and a command that reports too fast waits."""

    def __init__(self, path: Path) -> None:
        os.mkfifo(path, 0o600)
        self._end, self._rest = os.open(path, os.O_RDWR), b""

    def lines(self) -> Iterator[bytes]:
        """Those that have come. The rest of a long one is waited for a little."""
        for _ in range(_READS_AT_ONCE):
            ready = select.poll()
            ready.register(self._end, select.POLLIN)
            if not ready.poll(10 if self._rest else 0):
                return
            *whole, self._rest = (self._rest + os.read(self._end, 2**20)).split(b"\n")
            yield from whole
