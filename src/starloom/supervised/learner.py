"""Training a task's model, as the shared loop drives it."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from starloom.errors import DivergedError, SpecError
from starloom.jit import Array
from starloom.spec.gate import Metrics
from starloom.spec.supervised import SupervisedSpec
from starloom.storage.checkpoints import Checkpoint, Piece
from starloom.supervised.batches import Batch, Batches
from starloom.supervised.network import Network
from starloom.supervised.stepper import Stepper
from starloom.supervised.task import Task
from starloom.training import drift
from starloom.training.checkpointer import Pieces
from starloom.training.communicator import Communicator
from starloom.training.descent import Descent, assign, named, values_of
from starloom.training.optimizers import DEFAULT_RATES, optimizer_for
from starloom.training.reporter import Reporter
from starloom.training.schedules import Rate

#: A checkpoint's groups. Each worker has a part of the last, whose key is its rank.
MODEL, INPUTS, OPTIMIZER, EXCHANGE = "model", "inputs", "optimizer", "exchange"


def load_network(task: Task, spec: SupervisedSpec, checkpoint: Checkpoint) -> Network:
    """Without any samples: a checkpoint says what shapes the model was built for."""
    inputs = json.loads(checkpoint.state(INPUTS)[INPUTS].tobytes(), object_hook=_blank)
    load_weights(network := Network(task, spec, inputs), checkpoint)
    return network


def _describe(array: Array) -> dict[str, Any]:
    return {"__array__": [array.shape, "str" if array.dtype.kind in "OSU" else array.dtype.name]}


def _blank(found: dict[str, Any]) -> Any:
    return np.zeros(*found["__array__"]) if "__array__" in found else found


def load_weights(network: Network, checkpoint: Checkpoint) -> None:
    assign(named(MODEL, network.model.weights), checkpoint.state(MODEL))


@dataclass
class TaskLearner:
    task: Task
    spec: SupervisedSpec
    samples: Batches
    validation: Batches | None
    team: Communicator
    reporter: Reporter
    _step: int = 0

    @property
    def epoch_rows(self) -> int:
        return self.samples.rows

    @property
    def rate(self) -> float:
        return self._descent.rate

    def begin(self, parent: Checkpoint | None) -> Metrics:
        """A parent gives only its weights, so any other setting may differ."""
        with self.reporter.timing("loading"):
            self._build()
            if parent:
                load_weights(self._network, parent)
        self._check_replicas()
        return {}

    def load(self, checkpoint: Checkpoint) -> None:
        self._build()
        load_weights(self._network, checkpoint)
        self._descent.load_optimizer(checkpoint.state(OPTIMIZER))
        self._step, team = checkpoint.manifest.position.step, self.team
        before = sum(part.group == EXCHANGE for part in checkpoint.manifest.parts)
        # Whoever is new has no residuals to take over, and measures again with the rest.
        for rank in range(team.rank, before, team.size):
            [state] = checkpoint.arrays(EXCHANGE, (rank, rank))
            self._stepper.sum.load(state)

    def freeze(self, since: int) -> Pieces:
        self._check_replicas()
        rank = self.team.rank
        pieces = [Piece(EXCHANGE, self._stepper.sum.state(), keys=(rank, rank))]
        if rank == 0:
            pieces.append(Piece(MODEL, values_of(named(MODEL, self._network.model.weights))))
            shapes = json.dumps(self.samples.example[0], default=_describe).encode()
            pieces.append(Piece(INPUTS, {INPUTS: np.frombuffer(shapes, np.uint8)}))
            pieces.append(Piece(OPTIMIZER, self._descent.optimizer_state()))
        return (piece for piece in pieces)

    def batches(self, epoch: int, offset: int) -> Iterator[tuple[int, Batch]]:
        weights = self._network.model.count_params()
        steps = self.samples.steps_at_once(weights) if self._stepper.takes_several else 1
        return ((batch.rows, batch) for batch in self.samples.epoch(epoch, offset, steps))

    def step(self, batch: Batch, step: int, rate: Rate, votes: Array) -> tuple[float, Array]:
        self._step = step + len(rate.later)
        loss, votes = self._stepper.step(batch, step, rate, votes)
        if not math.isfinite(loss):
            raise DivergedError(
                f"The loss is {str(loss).replace('nan', 'NaN')} by step {self._step}. Lower the learning "
                "rate, add a warmup, or look for inputs and labels that are out of range."
            )
        if step % drift.EVERY_STEPS == 0:
            self._check_replicas()
        return loss, votes

    def glance(self) -> Metrics:
        return {}

    def validate(self) -> Metrics:
        measured = (
            self._network.evaluate(self.validation, self.team, self.reporter) if self.validation else {}
        )
        return measured | self._descent.metrics()

    def _check_replicas(self) -> None:
        drift.check_replicas(self.team, self._network.model.weights, self._step)

    def _build(self) -> None:
        training, example = self.spec.training, self.samples.example
        self._network = network = Network(self.task, self.spec, example[0])
        if not network.model.trainable_variables:
            raise SpecError("task: model() gave a model that has no trainable weights.")
        optimizer = optimizer_for(
            network.model, training, training.learning_rate or DEFAULT_RATES[training.optimizer]
        )
        self._descent = Descent(network.model, network.signature, optimizer, network.loss, training)
        self._stepper = Stepper(
            self._descent, example, self.spec, self.team, self.reporter, xla=network.uses_xla
        )
