"""Choosing by measurement: the allreduce for each size, and how much to fuse for one model."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from starloom.spec.schema import Record
from starloom.spec.supervised import Algorithm
from starloom.training.allreduce import allreduce
from starloom.training.communicator import Communicator

#: In bytes. Beyond the last, time is taken to grow in proportion.
SIZES = [4**power for power in range(6, 13)]

#: Each size is timed so many times, or until each algorithm has had so long.
_ROUNDS, _SECONDS = 15, 0.1
#: So that one lucky round chooses nothing.
_FEWEST_ROUNDS = 3
#: Fusing pieces copies them.
_COPIED_BYTES_PER_SECOND = 5e9


class Timings(Record):
    sizes: list[int]
    seconds: dict[Algorithm, list[float]]

    def cost(self, algorithm: Algorithm, size: int) -> float:
        return float(np.interp(size, self.sizes, self.seconds[algorithm])) * max(1, size / self.sizes[-1])

    def best(self, size: int) -> Algorithm:
        return min(self.seconds, key=lambda algorithm: self.cost(algorithm, size))

    def least(self, size: int) -> float:
        return self.cost(self.best(size), size)


def time_algorithms(
    team: Communicator,
    algorithms: Sequence[Algorithm],
    sizes: Sequence[int],
    dtype: Any = tf.float32,
    limits: tuple[int, float] = (_ROUNDS, _SECONDS),
) -> Timings:
    """The same on every worker. They take turns, so that a busy moment does not fall on one alone."""
    medians = []
    for size in sizes:
        tensor = tf.ones(size // dtype.size, dtype)
        rounds = [_time_each(team, algorithms, tensor) for _ in range(2)][1:]  # the first makes buffers
        while len(rounds) < (limits[0] if np.sum(rounds) < limits[1] * len(algorithms) else _FEWEST_ROUNDS):
            rounds.append(_time_each(team, algorithms, tensor))
        medians.append(np.median(rounds, axis=0))
    return Timings(
        sizes=list(sizes), seconds=dict(zip(algorithms, np.transpose(medians).tolist(), strict=True))
    )


def _time_each(team: Communicator, algorithms: Sequence[Algorithm], tensor: Any) -> list[float]:
    seconds = []
    for algorithm in algorithms:
        began = time.perf_counter()
        allreduce(team, tensor, algorithm)
        tf.test.experimental.sync_devices()
        seconds.append(time.perf_counter() - began)
    return list(team.sum(np.array(seconds)) / team.size)


def buckets(sizes: Sequence[int], threshold: float) -> list[range]:
    """Neighbouring pieces, as many as stay within the threshold. A larger one goes alone."""
    found: list[range] = []
    for number in range(len(sizes)):
        if found and sum(sizes[found[-1].start : number + 1]) <= threshold:
            found[-1] = range(found[-1].start, number + 1)
        else:
            found.append(range(number, number + 1))
    return found


def finishing_time(
    sizes: Sequence[int], ready: Sequence[float], threshold: float, cost: Callable[[int], float]
) -> float:
    """When the last sum is there, if each piece is `ready` then, and buckets are sent one at a time."""
    free = 0.0
    for bucket in buckets(sizes, threshold):
        size = sum(sizes[bucket.start : bucket.stop])
        copying = size / _COPIED_BYTES_PER_SECOND if len(bucket) > 1 else 0
        free = max(free, ready[bucket[-1]]) + copying + cost(size)
    return free


def best_threshold(sizes: Sequence[int], ready: Sequence[float], cost: Callable[[int], float]) -> int:
    options = sorted({sum(sizes[a:b]) for b in range(len(sizes) + 1) for a in range(b + 1)})
    return min(options, key=lambda threshold: finishing_time(sizes, ready, threshold, cost))
