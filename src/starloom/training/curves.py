"""How fast a job learns, and the scalars that every job charts without being asked."""

import time
from collections.abc import Callable

from starloom.spec.gate import Metrics
from starloom.training.journal import Journal

#: Points come ever more rarely, so that a stream does not fill the catalog.
_POINT_SECONDS, _POINT_SHARE_OF_AGE = (0.25, 60.0), 0.002


class Curves:
    """Its speeds leave out pauses and the first step, in which the model is compiled."""

    def __init__(self, journal: Journal | None, glance: Callable[[], Metrics], group: str = "train") -> None:
        """`glance` gives further values for a point. It is called on worker 0 alone."""
        self._journal, self._glance, self._group = journal, glance, group
        self._rows, self._seconds = 0, 0.0
        self._last: float | None = None
        #: Those two, as of the last point.
        self._charted = 0, 0.0
        #: Since then: the summed loss, and its rows.
        self._loss, self._lost_on = 0.0, 0

    @property
    def per_second(self) -> float | None:
        return self._rows / self._seconds if self._rows else None

    def resume(self) -> None:
        self._last = self._last and time.perf_counter()

    def step(self, number: int, rows: int, loss: float | None = None) -> None:
        now, is_first = time.perf_counter(), self._last is None
        if self._last:
            self._rows, self._seconds = self._rows + rows, self._seconds + now - self._last
        if loss is not None:
            self._loss, self._lost_on = self._loss + loss * rows, self._lost_on + rows
        self._last, (shortest, longest) = now, _POINT_SECONDS
        pause = min(max(shortest, _POINT_SHARE_OF_AGE * self._seconds), longest)
        if is_first or self._seconds - self._charted[1] >= pause:
            self.chart(number)

    def chart(self, number: int) -> None:
        """Make a point of the steps since the last one."""
        rows, seconds = self._rows - self._charted[0], self._seconds - self._charted[1]
        values: Metrics = {"loss": self._loss / self._lost_on} if self._lost_on else {}
        values |= {"samples_per_second": rows / seconds} if rows else {}
        self._charted, self._loss, self._lost_on = (self._rows, self._seconds), 0.0, 0
        if self._journal and values:
            values |= self._glance()
            self._journal.note(number, {f"{self._group}/{name}": value for name, value in values.items()})
