"""Prints the samples a second of a spec's dense step, repeated on one batch that is already embedded."""

import sys
import time

import numpy as np

from starloom.feed.decoding import LABELS, WEIGHTS
from starloom.feed.network import build_replica
from starloom.spec.job import Spec
from starloom.training.tensors import tensor_buffer

WARM_UP_STEPS, STEPS = 16, 400


def main() -> None:
    spec = Spec.model_validate_json(sys.argv[1])
    rows, replica, random = spec.training.batch_size, build_replica(spec), np.random.default_rng(0)
    inputs = {tensor.name: tensor_buffer((rows, *tensor.shape[1:])) for tensor in replica.model.inputs}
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
