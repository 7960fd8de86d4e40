"""What each rank does in the tests of allreduce."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from starloom.spec.supervised import Communication
from starloom.training.allreduce import allreduce
from starloom.training.communicator import connect
from starloom.training.compression import sum_as_halves
from starloom.training.quantization import NibbleSum

ALGORITHMS = ("direct", "ring", "hierarchical", "torus2d", "torus3d")
LENGTHS = (1, 7, 1021, 100_003)


def numbers(rank, length):
    return np.random.default_rng([rank, length]).normal(size=length).astype(np.float32)


def sum_every_way(seat):
    """The largest error of each algorithm, in 32 and in 16 bits, and a hash of all that it gave."""
    found = {}
    with connect(seat, shared_memory=False, gradients=Communication()) as team:
        for name in ALGORITHMS:
            errors, digest = [], hashlib.sha256()
            for length in LENGTHS:
                plain = sum(numbers(rank, length).astype(float) for rank in range(team.size))
                own = tf.constant(numbers(team.rank, length))
                whole = allreduce(team, own, name).numpy()
                # So small that fp16 itself would hold only zeros.
                [half] = sum_as_halves(
                    team, [own * 1e-9], lambda flat, name=name: allreduce(team, flat, name)
                )
                errors.append([abs(whole - plain).max(), abs(half.numpy() * 1e9 - plain).max()])
                digest.update(whole.tobytes() + half.numpy().tobytes())
            found[name] = [*np.max(errors, axis=0).tolist(), digest.hexdigest()]
        with ThreadPoolExecutor(1) as sender:
            rounded = NibbleSum(team, length).start(own.numpy(), sender)()
        return found, team.algorithms, [float(np.std(rounded - plain) / np.std(plain)), float(rounded.sum())]
