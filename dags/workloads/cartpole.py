"""Balancing a pole by policy gradient. Each worker plays its own episodes, and stock Horovod averages."""

from typing import Any

import gymnasium
import horovod.tensorflow as hvd
import numpy as np

from starloom import job

EPISODES, RATE, DISCOUNT = 8, 0.5, 0.98
#: The pole's angle is about a tenth the size of the other three observations.
SCALES = np.array([1, 1, 10, 1])


def learn(rounds: int) -> float:
    """Gives the mean length of the last round's episodes, of at most 500."""
    hvd.init()
    game, weights, first, length = gymnasium.make("CartPole-v1"), np.zeros(4), 0, 0.0
    if restored := job.restored():
        state = np.load(restored / "policy.npz")
        weights, first, length = state["weights"], int(state["rounds"]), float(state["length"])
    for number in range(first, rounds):
        random = np.random.default_rng([number, job.rank])
        scores, returns = map(
            np.concatenate, zip(*(play(game, weights, random) for _ in range(EPISODES)), strict=True)
        )
        own = np.append((returns - returns.mean()) @ scores / len(returns), len(returns) / EPISODES)
        with job.timing("communication"):
            *gradient, length = hvd.allreduce(own).numpy()
        weights = weights + RATE * np.array(gradient) / np.linalg.norm(gradient)
        job.report(episode_length=length)
        if job.wants_checkpoint() or (job.rank == 0 and number == rounds - 1):
            with job.saving() as folder:
                np.savez(folder / "policy.npz", weights=weights, rounds=number + 1, length=length)
    return length


def play(game: Any, weights: Any, random: np.random.Generator) -> tuple[Any, Any]:
    """For each move: the gradient of its log-probability, and the discounted reward from there on."""
    seen, scores, is_over = game.reset(seed=int(random.integers(2**31)))[0], [], False
    while not is_over:
        right = 1 / (1 + np.exp(-weights @ (SCALES * seen)))
        move = int(random.random() < right)
        scores.append((move - right) * SCALES * seen)
        seen, _, fell, timed_out, _ = game.step(move)
        is_over = fell or timed_out
    return np.array(scores), (1 - DISCOUNT ** np.arange(len(scores), 0, -1)) / (1 - DISCOUNT)
