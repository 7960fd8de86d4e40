"""Summing a gradient over the workers piece by piece, while the backward pass makes the next."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from starloom.jit import Array
from starloom.spec.schema import Record
from starloom.spec.supervised import Algorithm, Communication
from starloom.training import tuning
from starloom.training.allreduce import allreduce
from starloom.training.communicator import Communicator
from starloom.training.compression import DEFAULT_DENSITY, TopK, sum_as_halves
from starloom.training.quantization import NibbleSum
from starloom.training.reporter import Reporter
from starloom.training.tensors import Tensor, as_tensor

#: A gradient is cut into at most so many pieces, of at least so many numbers.
_PIECES, _LEAST_NUMBERS = 16, 2**18
#: The first steps are not fused, and show when each piece is ready.
_WATCHED_STEPS = 4


def pieces_of(variables: Sequence[Any]) -> list[range]:
    """Neighbouring variables, from the last. This depends on nothing but the model."""
    sizes = [math.prod(variable.shape) for variable in variables]
    enough, stops = max(_LEAST_NUMBERS, sum(sizes) / _PIECES), [len(sizes)]
    for number in reversed(range(1, len(sizes))):
        if sum(sizes[number : stops[-1]]) >= enough and sum(sizes[:number]) >= _LEAST_NUMBERS:
            stops.append(number)
    return [range(start, stop) for start, stop in zip([*stops[1:], 0], stops, strict=True)]


class Plan(Record):
    """What was measured. The order of additions follows from it, so a resumed job must keep it."""

    #: What it was measured on.
    team: str
    timings: tuning.Timings | None = None
    threshold: float | None = None


class GradientSum:
    """Between a step's first `add` and its `finish`, nothing else may use the team."""

    def __init__(
        self, team: Communicator, settings: Communication, sizes: Sequence[int], reporter: Reporter
    ) -> None:
        """`sizes` count each piece's numbers. The first piece is never compressed."""
        self._team, self._settings, self._reporter = team, settings, reporter
        self._dtype = tf.float16 if settings.compression == "fp16" else tf.float32
        self._bytes = [size * self._dtype.size for size in sizes]
        is_sparse = settings.compression == "topk"
        self._top_k = TopK(team, sizes[1:], settings.density or DEFAULT_DENSITY) if is_sparse else None
        is_rounded = settings.compression == "int4" and team.size > 1
        self._nibbles = [NibbleSum(team, size) for size in sizes[1:] if is_rounded]
        self._sender = ThreadPoolExecutor(1, "gradients")
        self._pieces: list[Tensor] = []
        self._sums: list[Callable[[], list[Tensor]]] = []
        self._moments: list[float] = []
        self._has_buckets = settings.sums_buckets and team.size > 1
        threshold = settings.fusion if self._has_buckets else 0
        self._adopt(Plan(team=f"{team.grid} through {team.medium}", threshold=threshold))

    def add(self, piece: Tensor) -> None:
        """Call with each piece in turn."""
        plan = self._plan
        if self._has_buckets and not plan.timings:
            self._time_algorithms()
        if plan.threshold is None:
            tf.test.experimental.sync_devices()
            self._moments.append(time.perf_counter())
        self._pieces.append(piece)
        bucket = self._buckets[len(self._sums)]
        if bucket.stop == len(self._pieces):
            self._sums.append(self._start(bucket))

    def finish(self) -> list[Tensor]:
        with self._reporter.timing("communication"):
            totals = [total for wait in self._sums for total in wait()]
        self._pieces, self._sums = [], []
        if len(self._moments) == _WATCHED_STEPS * len(self._bytes):
            self._choose_threshold()
        return totals

    def state(self) -> dict[str, Array]:
        """This worker's own."""
        residuals = self._top_k.residuals if self._top_k else []
        plan = np.frombuffer(self._plan.model_dump_json().encode(), np.uint8)
        return {"plan": plan} | {f"residual-{i}": residual.copy() for i, residual in enumerate(residuals)}

    def load(self, state: Mapping[str, Array]) -> None:
        """Residuals are added, so that any worker can take over those of several."""
        if (plan := Plan.model_validate_json(state["plan"].tobytes())).team == self._plan.team:
            self._adopt(plan)
        for i, residual in enumerate(self._top_k.residuals if self._top_k else []):
            residual += state[f"residual-{i}"]

    def _adopt(self, plan: Plan) -> None:
        self._plan, self._buckets = plan, tuning.buckets(self._bytes, plan.threshold or 0)
        if self._settings.compression and len(first := self._buckets[0]) > 1:
            self._buckets[:1] = first[:1], first[1:]

    def _time_algorithms(self) -> None:
        sizes = [size for size in tuning.SIZES if size / 4 < sum(self._bytes)] or tuning.SIZES[:1]
        with self._reporter.timing("communication"):
            timings = tuning.time_algorithms(self._team, self._team.algorithms, sizes, self._dtype)
        self._adopt(self._plan.model_copy(update={"timings": timings}))

    def _choose_threshold(self) -> None:
        moments, self._moments = np.reshape(self._moments, (_WATCHED_STEPS, -1)), []
        ready = self._team.sum((moments - moments[:, :1]).min(axis=0)) / self._team.size
        timings = self._plan.timings
        assert timings
        threshold = tuning.best_threshold(self._bytes, ready.tolist(), timings.least)
        self._adopt(self._plan.model_copy(update={"threshold": threshold}))
        sizes = [sum(self._bytes[bucket.start : bucket.stop]) for bucket in self._buckets]
        chosen = ", ".join(f"{size / 2**20:.2f} MiB ({timings.best(size)})" for size in sizes)
        self._reporter.say(f"Gradients go in buckets of {chosen}.")

    def _start(self, bucket: range) -> Callable[[], list[Tensor]]:
        """Gives what waits for the sums."""
        if self._nibbles and bucket.start:
            with self._reporter.timing("communication"):
                wait = self._nibbles[bucket.start - 1].start(np.asarray(self._pieces[-1]), self._sender)
            return lambda: [as_tensor(wait())]
        if bucket.stop == len(self._bytes):  # there is nothing left to do meanwhile
            return lambda: self._sum(bucket)
        return self._sender.submit(self._sum, bucket).result

    def _sum(self, bucket: range) -> list[Tensor]:
        pieces = self._pieces[bucket.start : bucket.stop]
        if self._top_k and bucket.start:
            return [self._top_k.sum(bucket.start - 1, pieces[0])]
        if self._team.size == 1:
            return pieces
        if self._settings.compression and bucket.start:
            return sum_as_halves(self._team, pieces, self._add_up)
        if len(pieces) == 1:
            return [self._add_up(pieces[0])]
        return list(tf.split(self._add_up(tf.concat(pieces, 0)), [piece.shape[0] for piece in pieces]))

    def _add_up(self, flat: Tensor) -> Tensor:
        timings = self._plan.timings
        algorithm: Algorithm = (
            timings.best(flat.shape[0] * flat.dtype.size) if timings else self._team.algorithms[0]
        )
        return allreduce(self._team, flat, algorithm)
