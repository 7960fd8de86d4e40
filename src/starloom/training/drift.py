"""Noticing that the workers' copies of a model are no longer the same."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from starloom.errors import DivergedError
from starloom.jit import Array, kernel
from starloom.training.communicator import Communicator

EVERY_STEPS = 200

#: Of a weight's norm. Different processors may round the same update differently.
_TOLERANCE = 1e-4


@kernel
def _fingerprint(values: Array) -> tuple[float, float]:
    """The sum with signs that look random, which any change moves by about its own norm, and the norm."""
    projection = squares = 0.0
    for i in range(len(values)):
        value = np.float64(values[i])
        projection += value * (1 - (i * 2654435761 >> 15 & 2))
        squares += value * value
    return projection, np.sqrt(squares)


def check_replicas(team: Communicator, variables: Sequence[Any], step: int) -> None:
    if team.size == 1 or not variables:
        return
    own = np.array([_fingerprint(np.array(v.numpy(), np.float32).reshape(-1)) for v in variables])
    prints_RV2 = np.stack([parcel[0] for parcel in team.exchange([[own]] * team.size)[0]])
    # Of two workers, the first counts as right.
    usual_V2 = np.median([prints_RV2[0], *prints_RV2] if team.size % 2 == 0 else prints_RV2, axis=0)
    apart_RV = (abs(prints_RV2 - usual_V2) > _TOLERANCE * usual_V2[:, 1:]).any(axis=2)
    if apart_RV.any():
        rank, variable = np.argwhere(apart_RV)[0]
        raise DivergedError(
            f'By step {step}, worker {rank} has drifted from the others in "{variables[variable].path}". '
            "Something changes that weight outside the optimizer, or makes it differently on each worker."
        )
