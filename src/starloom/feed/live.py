"""Metrics over the latest rows, each scored before it was trained on."""

from collections import deque

import numpy as np

from starloom.feed.decoding import LABELS, USERS, WEIGHTS
from starloom.feed.metrics import correction_of, measure
from starloom.jit import Array
from starloom.spec.gate import Metrics
from starloom.spec.job import Spec
from starloom.training.communicator import Communicator
from starloom.training.reader import Rows


class LiveMetrics:
    def __init__(self, spec: Spec, window_rows: int, team: Communicator) -> None:
        self._spec, self._window_rows, self._team = spec, window_rows, team
        #: For each step: the rows of all workers, and this one's logits, labels, weights and users.
        self._steps: deque[tuple[int, list[Array]]] = deque()
        self._rows = 0
        nothing = np.empty((0, len(spec.data.label)), np.float32)
        self._nothing: list[Array] = [nothing, nothing, nothing[:, 0], np.empty(0, np.uint64)]

    def add(self, total_rows: int, rows: Rows, logits: Array | None) -> None:
        mine = self._nothing
        if logits is not None:
            # A negative that was kept stands for those that were not.
            stands_for = np.where(rows[LABELS][:, 0] > 0, 1, 1 / self._spec.data.keep_negatives)
            weights = (rows[WEIGHTS] * stands_for).astype(np.float32)
            mine = [
                logits + correction_of(self._spec),
                rows[LABELS],
                weights,
                rows.get(USERS, self._nothing[3]),
            ]
        self._steps.append((total_rows, mine))
        self._rows += total_rows
        while self._rows - self._steps[0][0] >= self._window_rows:
            self._rows -= self._steps.popleft()[0]

    def measure(self) -> Metrics:
        """Call on every worker."""
        if 16 * self._rows < self._window_rows:
            return {}
        columns = zip(*(mine for _, mine in self._steps), strict=True)
        return measure(self._spec, self._team, *map(np.concatenate, columns))
