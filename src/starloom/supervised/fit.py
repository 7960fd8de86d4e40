"""Training with `model.fit` on several workers, in a command or function that Starloom runs.

model.compile(distributed(keras.optimizers.Adam()), loss)
model.fit(x[job.rank :: job.size], y[job.rank :: job.size], callbacks=[Distributed()])
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np
import tensorflow as tf

from starloom import job
from starloom.errors import DivergedError, SpecError
from starloom.spec.schema import validate
from starloom.spec.supervised import Communication
from starloom.supervised.keeper import Keeper
from starloom.training import drift, gpu
from starloom.training.communicator import Communicator, connect
from starloom.training.fusion import GradientSum, pieces_of
from starloom.training.reporter import Reporter
from starloom.training.seat import Seat
from starloom.training.tensors import Tensor, flatten, unflatten

_wrapped: "WeakKeyDictionary[Any, _Averaging]" = WeakKeyDictionary()
_connections: list[object] = []

# Here, because once TensorFlow has made a variable it is too late.
_HAS_GPU = bool(tf.config.list_physical_devices("GPU"))
if _HAS_GPU and job.size > 1:
    gpu.choose_gpu(job.local_rank)


def distributed(optimizer: Any, **communication: Any) -> Any:
    """Make an optimizer apply the mean gradient of all workers' rows.

    :param communication: `allreduce`, `fusion` and any `compression` but topk, as in a spec.
    """
    settings = validate(Communication, communication, "distributed")
    if settings.compression == "topk":
        raise SpecError("distributed: topk needs a Task, where each worker's residuals are checkpointed.")
    team, optimizer = _join(settings.allreduce), keras.optimizers.get(optimizer)
    is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    if keras.config.dtype_policy().name == "mixed_float16" and not is_scaled:
        # `compile` would put this outside, where each worker would skip steps of its own.
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    _wrapped[optimizer] = averaging = _Averaging(optimizer.apply, team, settings)
    optimizer.apply = averaging.apply
    return optimizer


@cache
def _join(allreduce: str) -> Communicator:
    if _connections:
        raise SpecError("distributed: all optimizers of one program must name the same `allreduce`.")
    settings = Communication(allreduce=allreduce)
    connection = connect(Seat.from_variables(), shared_memory=True, gpu=_HAS_GPU, gradients=settings)
    _connections.append(connection)
    return connection.__enter__()


class _Averaging:
    """The optimizer's side. A worker whose epoch is shorter than others' goes on with empty batches."""

    def __init__(self, apply: Callable[..., None], team: Communicator, settings: Communication) -> None:
        self._apply, self.team, self._settings = apply, team, settings
        self.reporter = Reporter(team.rank, lambda _: None)
        self.model: Any = None
        self.steps = 0

    def begin(self, model: Any) -> None:
        self.model, self._trainable = model, model.trainable_variables
        self._statistics = [
            weight
            for layer in model._flatten_layers()
            for weight in layer._non_trainable_variables
            if layer.trainable and "float" in weight.dtype
        ]
        self._pieces = [slice(piece.start, piece.stop) for piece in pieces_of(self._trainable)]
        groups = [self._statistics, *(self._trainable[piece] for piece in self._pieces)]
        self._sizes = [sum(math.prod(variable.shape) for variable in group) for group in groups]
        self._sizes[0] += 1
        self._sum = GradientSum(self.team, self._settings, self._sizes, self.reporter)
        self._follow = tf.function(lambda: self._take([tf.zeros(size) for size in self._sizes], 0))
        train_step = type(model).train_step

        def counted(data: Any) -> Any:
            self._own_rows = tf.shape(next(t for t in tf.nest.flatten(data) if t is not None))[0]
            return train_step(model, data)

        # Horovod's ops cannot run inside XLA.
        model.train_step, model.jit_compile = counted, model.jit_compile and self.team.size == 1
        model.make_train_function(force=True)

    def apply(self, gradients: Sequence[Tensor], variables: Sequence[Any] | None = None) -> None:
        if self.model is None:
            raise SpecError("A distributed optimizer needs `Distributed()` among the callbacks of `fit`.")
        if self.team.size == 1:
            self._apply(gradients, variables)
            return
        given = dict(zip(map(id, variables or self._trainable), gradients, strict=True))
        if len(given) != len(self._trainable):
            raise SpecError(
                "A distributed optimizer must update all of the model's trainable weights at once."
            )
        dense = [tf.zeros(v.shape) if given[id(v)] is None else given[id(v)] for v in self._trainable]
        moved = flatten([*(tf.cast(v.value, tf.float32) for v in self._statistics), tf.zeros(1)])
        self._take([moved, *(flatten(dense[piece]) for piece in self._pieces)], self._own_rows)

    def follow(self) -> None:
        """Take part in steps until no worker has rows left."""
        while self.team.size > 1 and self.meet("training", 0):
            self._follow()

    def meet(self, doing: str, rows: int = 0) -> int:
        """Gives all workers' rows. Those who do different things would otherwise wait for ever."""
        with self.reporter.timing("communication"):
            everyone = self.team.gather([doing, rows])
        for rank, (theirs, _) in enumerate(everyone):
            if theirs != everyone[0][0]:
                raise DivergedError(
                    f"Worker {rank} is {theirs} while worker 0 is {everyone[0][0]}. "
                    "All must call `fit` with the same epochs and callbacks."
                )
        return sum(count for _, count in everyone)

    def _take(self, pieces: list[Tensor], rows: Any) -> None:
        # The calls into Python keep their order, and each waits only for its own piece.
        share = tf.py_function(self._share_of, [rows], tf.float32)
        for piece in pieces:
            tf.py_function(self._sum.add, [piece * share], [])
        first, *totals = tf.py_function(self._sum.finish, [], [tf.float32] * len(pieces))
        for variable, mean in zip(self._statistics, unflatten(first, self._statistics), strict=True):
            variable.assign(tf.cast(mean, variable.dtype))
        gradients: list[Tensor] = []
        for piece, total in zip(self._pieces, totals, strict=True):
            gradients[:0] = unflatten(total, self._trainable[piece])
        self._apply(gradients, self._trainable)

    def _share_of(self, rows: Tensor) -> float:
        self.steps += 1
        if self.steps % drift.EVERY_STEPS == 0:
            drift.check_replicas(self.team, self._trainable, self.steps)
        # One who follows has met the others already.
        return int(rows) / self.meet("training", int(rows)) if rows else 0.0


class Distributed(keras.callbacks.Callback):  # type: ignore[misc]
    """Starts all workers from the same weights, and reports, checkpoints and resumes by the epoch.

    It comes first, so that other callbacks see metrics over all workers, and decide alike.
    """

    def on_train_begin(self, logs: Any = None) -> None:
        # Keras gives a callback no other way to the rest, whose state is saved once they have acted.
        model, callbacks = self.model, sys._getframe(1).f_locals["self"].callbacks
        if callbacks[0] is not self:
            raise SpecError("Distributed: put it first among the callbacks.")
        if model.optimizer not in _wrapped:
            raise SpecError("Distributed: compile the model with `distributed(optimizer)`, outermost.")
        if not model.built:
            raise SpecError("Distributed: build the model before `fit`, or give it a keras.Input.")
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        self._averaging = averaging = _wrapped[model.optimizer]
        self._team, self._is_training = averaging.team, False
        averaging.meet("starting to fit")
        callbacks.append(keeper := Keeper(averaging.team, callbacks[1:]))
        keeper.set_model(model)
        averaging.begin(model)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._is_training = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        job.pulse()

    on_test_batch_end = on_train_batch_end

    def on_test_begin(self, logs: Any = None) -> None:
        self._end_training()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        self._end_training()
        self._averaging.meet(f"ending epoch {epoch + 1}")
        drift.check_replicas(self._team, self.model.weights, self._averaging.steps)
        everyone = self._team.gather({name: float(np.mean(value)) for name, value in logs.items()})
        logs.update(
            {name: float(np.mean([each[name] for each in everyone if name in each])) for name in everyone[0]}
        )
        job.report(**logs)
        job.spend("communication", self._averaging.reporter.seconds.pop("communication", 0))

    def on_train_end(self, logs: Any = None) -> None:
        self._averaging.meet("ending fit")

    def _end_training(self) -> None:
        if self._is_training:
            self._is_training = False
            self._averaging.follow()
