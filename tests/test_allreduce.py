"""Summing gradients: the algorithms on real Horovod ranks, fusion, and top-k."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from starloom.training import tuning
from starloom.training.compression import TopK
from starloom.training.grid import Grid
from starloom.training.quantization import NibbleSum
from tests.support import ranks
from tests.support.collectives import ALGORITHMS, sum_every_way
from tests.support.engine import on_threads

#: What each number of ranks divides into. Any other algorithm goes on with the axes that there are.
DISTINCT = {2: 2, 3: 2, 4: 4, 6: 4, 8: 5}


@pytest.fixture(scope="module")
def sums():
    return dict(
        zip(DISTINCT, ranks.results_of(ranks.start(sum_every_way, [[n] for n in DISTINCT])), strict=True)
    )


@pytest.mark.parametrize("size", DISTINCT)
def test_each_allreduce_gives_every_rank_the_plain_sum(sums, size):
    found, offered, in_four_bits = sums[size][0]
    assert sums[size] == [[found, offered, in_four_bits]] * size
    assert 0 < in_four_bits[0] < 0.3
    assert offered == list(ALGORITHMS[: DISTINCT[size]])
    for name, (error, half_error, _) in found.items():
        assert (error < 1e-5, 0 < half_error < 0.03) == (True, True), (name, error, half_error)


@given(st.integers(1, 40), st.integers(1, 8), st.sampled_from(ALGORITHMS))
def test_a_grids_lines_cover_each_rank_once_and_start_within_pods(pods, local_size, algorithm):
    grid = Grid(pods * local_size, local_size)
    assert math.prod(grid.shape(algorithm)) == grid.size
    for axis in (lines := grid.lines(algorithm)):
        assert sorted(rank for group in axis for rank in group) == list(range(grid.size))
    if pods > 1 < local_size and algorithm not in ("direct", "ring"):
        assert lines[0] == [tuple(range(p * local_size, (p + 1) * local_size)) for p in range(pods)]


def test_a_thousand_gpus_make_even_grids():
    assert (Grid(1024, 8).shape("torus2d"), Grid(1024, 8).shape("torus3d")) == ((8, 128), (8, 8, 16))


@pytest.mark.parametrize(
    ("latency", "ready", "expected"),
    [
        (1.0, [0, 0.01, 0.02, 0.03], [range(4)]),
        (0.001, [0, 0.1, 0.2, 0.3], [range(i, i + 1) for i in range(4)]),
        (0.1, [0, 0, 0.3, 0.3], [range(2), range(2, 4)]),
    ],
    ids=["slow to start", "hidden behind compute", "in two bursts"],
)
def test_the_fusion_threshold_is_the_one_that_finishes_first(latency, ready, expected):
    threshold = tuning.best_threshold([1000] * 4, ready, lambda size: latency + size * 5e-5)
    assert tuning.buckets([1000] * 4, threshold) == expected


def test_the_algorithm_is_chosen_for_each_size():
    timings = tuning.Timings(sizes=[10, 1000], seconds={"direct": [1, 9], "torus2d": [3, 4]})
    assert [timings.best(size) for size in (1, 100, 900, 10**6)] == ["direct", "direct", "torus2d", "torus2d"]


@pytest.mark.parametrize(("workers", "length"), [(1, 50), (2, 70_001), (3, 999), (5, 7)])
def test_top_k_applies_k_entries_and_loses_nothing(workers, length):
    gradients = np.random.default_rng(workers).standard_t(3, (6, workers, length)).astype(np.float32)

    def work(team):
        top = TopK(team, [length], 0.05)
        return np.array([top.sum(0, tf.constant(g[team.rank])) for g in gradients]), top.residuals[0]

    applied, residuals = zip(*on_threads(workers, work), strict=True)
    assert all(np.array_equal(each, applied[0]) for each in applied)
    assert set(np.count_nonzero(applied[0], axis=1)) == {math.ceil(0.05 * length)}
    np.testing.assert_allclose(applied[0].sum(0) + sum(residuals), gradients.sum((0, 1)), atol=1e-4)


def test_top_k_takes_the_largest_sums_and_not_each_workers_largest():
    gradients = np.float32([[9, 0, 5, 0, 0, 1, 0, 0], [-8, 0, 0, 0, 0, 0, 0, 3]])
    [total, _] = on_threads(2, lambda team: TopK(team, [8], 0.25).sum(0, tf.constant(gradients[team.rank])))
    assert total.numpy().tolist() == [0, 0, 5, 0, 0, 0, 0, 3]


def test_nan_does_not_hide_in_a_residual():
    gradient = np.arange(100_000, dtype=np.float32)
    gradient[1] = np.nan
    [total] = on_threads(1, lambda team: TopK(team, [len(gradient)], 0.01).sum(0, tf.constant(gradient)))
    assert np.isnan(total[1])


@pytest.mark.parametrize(("workers", "length"), [(2, 70_001), (3, 2560), (5, 7)])
def test_four_bits_give_every_worker_the_same_sum_which_is_right_on_average(workers, length):
    gradients = np.random.default_rng(workers).normal(size=(workers, length)).astype(np.float32)
    gradients[:, 1::2] = 0.02 * abs(gradients[:, 1::2])  # which rounding to the nearest would lose

    def work(team):
        with ThreadPoolExecutor(1) as sender:
            summing = NibbleSum(team, length)
            # Other scales give other bits, and so other chances.
            totals = [summing.start(gradients[team.rank] * scale, sender)() / scale for scale in scales]
            return np.array(totals), summing.start(broken[team.rank], sender)()

    scales, broken, exact = (
        np.geomspace(1e-20, 1e20, 100, dtype=np.float32),
        gradients.copy(),
        gradients.sum(0),
    )
    broken[1, 3] = np.inf
    (totals, spoilt), *others = on_threads(workers, work)
    assert all(np.array_equal(totals, theirs) for theirs, _ in others)
    assert abs(totals - exact).max() <= 2 * abs(gradients).max(1).sum() / 7
    assert np.std(totals.mean(0) - exact) < np.std(totals - exact) / 5
    assert abs((totals.mean(0) - exact)[1::2].mean()) < 0.3 / math.sqrt(length)
    assert not np.isfinite(spoilt[3])
