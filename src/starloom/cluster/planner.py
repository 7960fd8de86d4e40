"""Which waiting jobs start now. A pure function of a snapshot."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Capacity:
    #: How many jobs may run at once. A job's workers share its slot, however many they are.
    slots: int


@dataclass(frozen=True)
class Plan:
    starts: list[int]
    #: Why each other job waits.
    waits: dict[int, str]


def plan(capacity: Capacity, running: Sequence[int], queued: Sequence[int]) -> Plan:
    """Admit whole jobs, the oldest first."""
    free = max(0, capacity.slots - len(running))
    in_order = sorted(queued)
    waits = {
        job: f"This machine runs {capacity.slots} jobs at a time, and it is number {place} in the queue."
        for place, job in enumerate(in_order[free:], start=1)
    }
    return Plan(in_order[:free], waits)
