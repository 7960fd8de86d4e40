"""Committing offsets to the consumer group, and measuring how far behind the topic they are."""

import threading
from collections.abc import Callable

from starloom.errors import StarloomError
from starloom.spec.stream import Offsets
from starloom.storage.kafka import Kafka
from starloom.training.reporter import Reporter

_SECONDS = 1.0


class LagWatch:
    """Works in the background, because nothing waits for the group: it is there for monitors."""

    def __init__(
        self, kafka: Kafka, topic: str, read: Callable[[], Offsets], reporter: Reporter, *, is_on: bool
    ) -> None:
        """`read` gives the offsets that the lag is counted from. One worker's watch is enough."""
        self._kafka, self._topic, self._read, self._reporter = kafka, topic, read, reporter
        self._uncommitted: Offsets | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch if is_on else None, name="lag", daemon=True)
        self._thread.start()

    def commit(self, offsets: Offsets) -> None:
        self._uncommitted = offsets

    def close(self) -> None:
        """Give the last commit a moment."""
        self._closing.set()
        self._thread.join(5)

    def _watch(self) -> None:
        committed = None
        while True:
            is_last = self._closing.is_set()
            try:
                if (offsets := self._uncommitted) and offsets != committed:
                    self._kafka.commit(self._topic, offsets)
                    committed = offsets
                if not is_last:
                    done, ends = self._read(), self._kafka.latest(self._topic)
                    lag = sum(max(0, end - done.get(partition, 0)) for partition, end in ends.items())
                    self._reporter.notes |= {"lag": lag, "trouble": None}
            except StarloomError as error:
                if self._reporter.notes.get("trouble") is None:
                    self._reporter.say(f'The group "{self._kafka.group}" may be out of date. {error}')
                self._reporter.notes["trouble"] = str(error)
            if is_last:
                return
            self._closing.wait(_SECONDS)


def lag_of(reporter: Reporter) -> dict[str, float | None]:
    """For a chart."""
    return {"lag": lag} if isinstance(lag := reporter.notes.get("lag"), int) else {}
