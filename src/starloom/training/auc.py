"""Exact, weighted AUC over scores that are spread across workers."""

import numpy as np

from starloom.jit import Array, kernel
from starloom.training.communicator import Communicator


def auc(team: Communicator, scores: Array, labels: Array, weights: Array) -> float | None:
    """None if there is only one class. Each worker sorts one range of the scores."""
    sample = np.sort(np.concatenate(team.gather(scores[:: len(scores) // 256 + 1].tolist())))
    bounds = sample[len(sample) * np.arange(1, team.size) // team.size]
    scores, labels, weights = _regroup(team, np.searchsorted(bounds, scores), scores, labels, weights)
    order = np.argsort(scores)
    counted = _count_pairs(np.zeros(len(order), np.uint64), scores[order], labels[order], weights[order])
    positive, negative, ordered = np.array(team.gather(counted.sum(axis=0).tolist())).T
    negative_below = np.cumsum(negative) - negative
    pairs = positive.sum() * negative.sum()
    return float((ordered + positive * negative_below).sum() / pairs) if pairs else None


def user_auc(team: Communicator, users: Array, scores: Array, labels: Array, weights: Array) -> float | None:
    """The mean of each user's AUC, weighted by their rows, over users who have both classes.

    This is the GAUC of Zhou et al., "Deep Interest Network for Click-Through Rate Prediction".
    A user key of 0 means that the user is not known.
    """
    owners = users % np.uint64(team.size)
    users, scores, labels, weights = _regroup(team, owners, users, scores, labels, weights * (users != 0))
    order = np.lexsort((scores, users))
    counted = _count_pairs(users[order], scores[order], labels[order], weights[order])
    positive, negative, ordered = counted[(counted[:, :2] > 0).all(axis=1)].T
    rows = positive + negative
    total, weight = team.sum(np.array([(rows * ordered / (positive * negative)).sum(), rows.sum()]))
    return float(total / weight) if weight else None


def _regroup(team: Communicator, owners: Array, *columns: Array) -> list[Array]:
    masks = (owners == rank for rank in range(team.size))
    received, _ = team.exchange([[column[mask] for column in columns] for mask in masks])
    return [np.concatenate(pieces) for pieces in zip(*received, strict=True)]


@kernel
def _count_pairs(groups: Array, scores: Array, labels: Array, weights: Array) -> Array:
    """For each group of sorted rows: positive weight, negative weight and rightly ordered pairs."""
    counted = np.zeros((1 + np.sum(groups[1:] != groups[:-1]), 3))
    group, positive, negative = 0, 0.0, 0.0
    for i in range(len(scores)):
        positive += weights[i] * labels[i]
        negative += weights[i] * (1 - labels[i])
        ends_group = i + 1 == len(scores) or groups[i + 1] != groups[i]
        if ends_group or scores[i + 1] != scores[i]:
            counted[group, 2] += positive * (counted[group, 1] + negative / 2)
            counted[group, 0] += positive
            counted[group, 1] += negative
            positive = negative = 0.0
            group += ends_group
    return counted
