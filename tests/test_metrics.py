"""Metrics over several workers against their definitions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from starloom.feed.metrics import measure
from starloom.spec.gate import metric_names
from starloom.spec.loading import load_spec
from tests.support.engine import on_threads
from tests.support.reference import pairwise_auc
from tests.support.samples import spec_for

SPEC = load_spec(
    spec_for(
        "x",
        data={"label": ["click", "seconds"], "user": "user"},
        model={"losses": {"seconds": {"kind": "mse"}}},
    )
).spec


@given(
    seed=st.integers(0, 1000),
    rows=st.integers(1, 300),
    workers=st.integers(1, 4),
    spread=st.sampled_from([0, 1e-6, 1, 50]),
)
def test_metrics_match_their_definitions(seed, rows, workers, spread):
    """Scores tie often, and may all lie within a millionth. Some workers may have no rows."""
    random = np.random.default_rng(seed)
    logits = np.float32(-3 + spread * random.normal(size=(rows, 2)).round(1))
    labels, weights = np.float32(random.random((rows, 2)) < 0.4), np.float32(random.integers(0, 4, rows))
    users, homes = random.integers(0, 6, rows, np.uint64), random.integers(workers, size=rows)

    everyone = on_threads(
        workers,
        lambda team: measure(SPEC, team, *(a[homes == team.rank] for a in (logits, labels, weights, users))),
    )

    scores, clicks, total = logits[:, 0].astype(float), labels[:, 0], weights.sum()
    per_user = [
        (pairwise_auc(scores[mine], clicks[mine], weights[mine]), weights[mine].sum())
        for mine in (users == user for user in range(1, 6))
    ]
    per_user = [pair for pair in per_user if pair[0] is not None]
    expected = {
        "auc": pairwise_auc(scores, clicks, weights),
        "logloss": weights @ (np.logaddexp(0, scores) - scores * clicks) / total if total else None,
        "calibration": weights @ (1 / (1 + np.exp(-scores))) / (weights @ clicks)
        if weights @ clicks
        else None,
        "user_auc": sum(a * w for a, w in per_user) / sum(w for _, w in per_user) if per_user else None,
        "seconds/mse": weights @ (logits[:, 1].astype(float) - labels[:, 1]) ** 2 / total if total else None,
    }
    assert list(expected) == metric_names(SPEC)
    close = {name: value and pytest.approx(value, rel=1e-5, abs=1e-6) for name, value in expected.items()}
    assert everyone == [close] * workers
