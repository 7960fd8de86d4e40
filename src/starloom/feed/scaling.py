"""Scaling numeric features, so that any unit and any tail trains well.

Each number is mapped through its feature's quantiles onto a normal distribution. The quantiles
come from the first rows of the first epoch and are stored with the model.
"""

from statistics import NormalDist
from typing import Self

import numpy as np

from starloom.jit import Array, kernel

SAMPLE_ROWS = 32_768

_KNOTS = 32


class Scaler:
    def __init__(self, knots_NK: Array, scores_NK: Array) -> None:
        """Each feature's rising knots, padded with infinity, and the value that each maps to."""
        self._knots, self._scores = np.array(knots_NK), np.array(scores_NK)
        with np.errstate(invalid="ignore"):
            slopes = np.diff(scores_NK, append=0) / np.diff(knots_NK, append=np.inf)
        self._slopes = np.nan_to_num(slopes)
        last = np.isfinite(knots_NK).sum(axis=1, keepdims=True) - 1
        self._highest = np.take_along_axis(knots_NK, last, axis=1)[:, 0].copy()

    @classmethod
    def fit(cls, sample_BN: Array) -> Self:
        knots = np.full((sample_BN.shape[1], _KNOTS), np.inf)
        scores = np.zeros(knots.shape)
        for feature, column in enumerate(sample_BN.T):
            values = np.sort(column[np.isfinite(column)]) if np.isfinite(column).any() else np.zeros(1)
            chosen = np.unique(values[np.linspace(0, len(values) - 1, _KNOTS).round().astype(int)])
            ranks = (np.searchsorted(values, chosen) + np.searchsorted(values, chosen, "right")) / 2
            knots[feature, : len(chosen)] = chosen
            scores[feature, : len(chosen)] = [
                NormalDist().inv_cdf(p) for p in (ranks / len(values)).clip(0.005, 0.995)
            ]
        return cls(knots, scores)

    def extended(self, fresh: "Scaler", places: list[int]) -> "Scaler":
        """`fresh`, which has more features, with this one's quantiles at these places among them."""
        knots, scores = fresh._knots.copy(), fresh._scores.copy()
        knots[places], scores[places] = self._knots, self._scores
        return Scaler(knots, scores)

    def state(self) -> dict[str, Array]:
        counts = np.isfinite(self._knots).sum(axis=1)
        return {"knots": np.nan_to_num(self._knots, posinf=0), "scores": self._scores, "counts": counts}

    @classmethod
    def from_state(cls, state: dict[str, Array]) -> Self:
        used = np.arange(_KNOTS) < state["counts"][:, None]
        return cls(np.where(used, state["knots"], np.inf), state["scores"])

    def apply(self, numbers_BN: Array, out: Array) -> Array:
        """Fill `out` with the scaled numbers (0 where missing) and then a flag for each missing."""
        _scale(numbers_BN, self._knots, self._scores, self._slopes, self._highest, out)
        return out


@kernel
def _scale(numbers: Array, knots: Array, scores: Array, slopes: Array, highest: Array, out: Array) -> None:
    features = numbers.shape[1]
    for row in range(len(numbers)):
        for f in range(features):
            number = numbers[row, f]
            missing = np.isnan(number)
            inside = min(max(0.0 if missing else number, knots[f, 0]), highest[f])
            at = np.uint64(0)
            for stride in (16, 8, 4, 2, 1):
                at += np.uint64(stride * (knots[f, at + np.uint64(stride)] <= inside))
            score = scores[f, at] + slopes[f, at] * (inside - knots[f, at])
            if number != inside and not missing:
                # Beyond what the sample held, values stay in order but grow ever more slowly.
                beyond = abs(number - inside) / ((highest[f] - knots[f, 0]) or 1.0)
                score += np.copysign(np.log1p(np.log1p(min(beyond, 1e30))), number - inside)
            out[row, f] = 0 if missing else score
            out[row, features + f] = missing
