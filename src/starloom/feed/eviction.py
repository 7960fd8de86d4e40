"""Forgetting rows by age and to stay under a memory cap.

Both go by steps and by totals over all workers, so the same rows go on any number of workers,
and again when a job is resumed.
"""

from collections.abc import Sequence

import numpy as np

from starloom.feed.rows import Rows, recency_at
from starloom.spec.job import Embeddings
from starloom.training.communicator import Communicator

#: Eviction reads every row, so it leaves this much of the cap in use and is not soon needed again.
_LOW_WATER = 0.9


def evict(
    stores: Sequence[Rows], limits: Embeddings, step: int, total_bytes: float, team: Communicator
) -> None:
    """Call on every worker after each step, with the bytes that all of them hold."""
    cutoff = 0
    if (idle := limits.max_idle_steps) and step > idle and step % max(1, idle // 10) == 0:
        cutoff = recency_at(step - idle + 1)
    if limits.max_memory and total_bytes > limits.max_memory:
        cutoff = max(cutoff, _cutoff_to_free(stores, total_bytes - _LOW_WATER * limits.max_memory, team))
    if cutoff:
        for rows in stores:
            rows.evict(cutoff)


def _cutoff_to_free(stores: Sequence[Rows], wanted_bytes: float, team: Communicator) -> int:
    """The lowest recency with that many bytes below it, found 16 bits at a time."""
    prefix = 0
    for shift in (48, 32, 16, 0):
        mine = np.sum([rows.count_recency(prefix, shift) * rows.row_bytes for rows in stores], axis=0)
        up_to = np.cumsum(team.sum(mine))
        digit = int(np.searchsorted(up_to, wanted_bytes))
        wanted_bytes -= up_to[digit - 1] if digit else 0
        prefix = prefix << 16 | digit
    return prefix + 1
