"""Prints the samples a second of a spec's dense step, repeated on one batch that is already embedded."""

import sys
import time

import numpy as np

from starloom.feed.decoding import LABELS, WEIGHTS
from starloom.feed.layout import groups_of
from starloom.feed.network import build_model, loss_of
from starloom.feed.optimizers import dense_optimizer
from starloom.spec.job import Spec
from starloom.training.replica import TrainingReplica, tensor_buffer

WARM_UP_STEPS, STEPS = 16, 400


def main() -> None:
    spec = Spec.model_validate_json(sys.argv[1])
    rows, model, random = spec.training.batch_size, build_model(spec), np.random.default_rng(0)
    replica = TrainingReplica(
        model, dense_optimizer(spec), loss_of(spec), [g.name for g in groups_of(spec)], 0
    )
    inputs = {tensor.name: tensor_buffer((rows, *tensor.shape[1:])) for tensor in model.inputs}
    for array in inputs.values():
        array[:] = random.normal(0, 0.1, array.shape)
    targets = {LABELS: np.float32(random.random((rows, 1)) < 0.25), WEIGHTS: np.ones(rows, np.float32)}
    for step in range(WARM_UP_STEPS + STEPS):
        if step == WARM_UP_STEPS:
            began = time.perf_counter()
        replica.apply(replica.gradients(inputs, targets, (rows, rows), step, 0)[1], 1.0)
    print(STEPS * rows / (time.perf_counter() - began))


if __name__ == "__main__":
    main()
