"""The table against a dict, and the optimizers against their formulas."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from starloom.feed import routing
from starloom.feed.eviction import evict
from starloom.feed.optimizers import RowOptimizer
from starloom.feed.rows import recency_at
from starloom.feed.table import FIRST_SPREAD, Table
from starloom.spec.job import Embeddings
from starloom.training.communicator import Communicator
from tests.support.engine import on_threads
from tests.support.reference import apply_rule

DIM, MIN_COUNT = 3, 2
#: Many share their low bits, and so their first slot in the index.
KEYS = st.builds(
    lambda high, low: high << 58 | low, st.integers(0, 63), st.sampled_from([1, 2, 15, 2**32 - 1])
)


def new_table(optimizer=None, **options):
    return Table(DIM, optimizer or RowOptimizer("sgd", 1.0), **options)


def first_weights(keys, seed=0):
    table = new_table(seed=seed)
    return table.vectors(table.lookup(np.uint64(keys), np.ones(len(keys)), 1))


class TableAndDict(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.table, self.step, self.snapshot = new_table(min_count=MIN_COUNT), 0, None
        self.rows, self.counts = {}, {}

    @rule(keys=st.lists(KEYS, max_size=40))
    def train(self, keys):
        self.step += 1
        found = routing.distinct(np.array(keys, np.uint64))
        places = self.table.lookup(found.keys, found.counts, self.step)
        self.table.update(places, np.full((len(places), DIM), self.step, np.float32), self.step, 1.0)
        for key in set(keys):
            if key not in self.rows:
                seen = self.counts.get(key, (0, 0))[1] + keys.count(key)
                if seen < MIN_COUNT or key in self.counts:
                    self.counts[key] = self.step, seen * (seen < MIN_COUNT)
                if seen < MIN_COUNT:
                    continue
                self.rows[key] = self.step, first_weights([key])[0].tolist()
            self.rows[key] = self.step, (np.float32(self.rows[key][1]) - self.step).tolist()

    @precondition(lambda self: self.snapshot is None)
    @rule(age=st.integers(0, 4))
    def forget(self, age):
        oldest = max(0, self.step - age)
        for rows, held in ((self.table.rows, self.rows), (self.table.candidates, self.counts)):
            rows.evict(recency_at(oldest))
            for key in [key for key, (step, _) in held.items() if step < oldest]:
                del held[key]

    @precondition(lambda self: self.snapshot is None)
    @rule()
    def freeze(self):
        frozen = self.table.rows.freeze()
        self.snapshot = frozen, frozen.slices(0, 1, most_bytes=200), [], dict(self.rows)

    @precondition(lambda self: self.snapshot)
    @rule()
    def write_some_of_the_snapshot(self):
        frozen, slices, written, expected = self.snapshot
        if piece := next(slices, None):
            (first, last), keys, steps, values = piece
            assert all(first <= key <= last for key in keys.tolist())
            written += zip(keys.tolist(), zip(steps.tolist(), values.tolist(), strict=True), strict=True)
        else:
            assert written == sorted(expected.items())
            frozen.release()
            self.snapshot = None

    @invariant()
    def holds_what_the_dict_holds(self):
        assert sorted(self.table.rows.keys.tolist()) == sorted(self.rows)
        assert sorted(self.table.candidates.keys.tolist()) == sorted(self.counts)
        asked = [*self.rows, *(set(self.counts) - set(self.rows)), 12345]
        vectors = self.table.vectors(self.table.rows.find(np.array(asked, np.uint64)))
        assert vectors.tolist() == [self.rows.get(key, (0, [0] * DIM))[1] for key in asked]


TestTableAndDict = TableAndDict.TestCase
TestTableAndDict.settings = settings(stateful_step_count=40)


def test_a_large_table_keeps_every_row_as_it_grows():
    keys = np.unique(np.random.default_rng(0).integers(1, 2**64, 600_000, np.uint64))
    table = new_table()
    for step, some in enumerate(np.array_split(keys, 7), start=1):
        table.lookup(some, np.ones(len(some)), step)
    assert table.rows.count == len(keys)
    np.testing.assert_array_equal(table.vectors(table.rows.find(keys)), first_weights(keys[::-1])[::-1])


def test_first_weights_depend_on_the_seed_and_fill_their_range():
    keys = np.arange(1, 5000) * 7919
    weights = first_weights(keys)
    assert np.abs(weights).max() == pytest.approx(FIRST_SPREAD, rel=0.01)
    assert weights.std() == pytest.approx(FIRST_SPREAD / 3**0.5, rel=0.03)
    assert abs(np.corrcoef(weights.ravel(), first_weights(keys, seed=1).ravel())[0, 1]) < 0.05


@given(st.lists(st.just(0) | KEYS, max_size=200), st.integers(1, 7))
def test_distinct_keys_are_grouped_by_their_owner(keys, workers):
    found = routing.distinct(np.array(keys, np.uint64), workers)
    assert [found.keys[place] if place >= 0 else 0 for place in found.places] == keys
    assert sorted(zip(found.keys.tolist(), found.counts.tolist(), strict=True)) == sorted(
        {(k, keys.count(k)) for k in keys if k}
    )
    for worker in range(workers):
        first, last = routing.key_range(worker, workers)
        owned = found.keys[found.bounds[worker] : found.bounds[worker + 1]]
        assert set(owned.tolist()) == {key for key in keys if key and first <= key <= last}


@pytest.mark.parametrize("workers", [1, 3, 7, 1000])
def test_owners_meet_exactly_at_their_ranges_ends(workers):
    ends = [max(1, key) for worker in range(workers) for key in routing.key_range(worker, workers)]
    assert routing.distinct(np.array(ends, np.uint64), workers).bounds.tolist() == list(
        range(0, 2 * workers + 1, 2)
    )


@pytest.mark.parametrize("name", ["sgd", "adagrad", "adam"])
def test_optimizers_follow_their_formulas_and_leave_other_rows_alone(name):
    table = new_table(RowOptimizer(name, 0.1, first_squares=0.01, decay=0.2))
    rows = table.lookup(np.uint64([5, 6]), np.ones(2), 1)
    (weights, untouched), state = table.vectors(rows), {}
    for step, gradient in enumerate(np.random.default_rng(0).normal(size=(6, DIM)), start=1):
        table.update(rows[:1], np.float32([gradient]), step, 0.5)
        weights, state = apply_rule(name, weights, state, gradient + 0.2 * weights, 0.05, step, 0.01)
    np.testing.assert_allclose(table.vectors(rows), [weights, untouched], atol=1e-6)


def test_ftrl_follows_the_paper_and_makes_weights_exactly_zero():
    rate, l1, l2 = 0.3, 0.8, 0.5
    table = new_table(RowOptimizer("ftrl", rate, first_squares=0.01, ftrl_l1=l1, ftrl_l2=l2))
    rows = table.lookup(np.uint64([5]), np.ones(1), 1)
    table.rows.values[rows, :DIM] = 0
    weights, z, n, zeros = np.zeros(DIM), np.zeros(DIM), np.full(DIM, 0.01), 0
    for step, gradient in enumerate(np.random.default_rng(0).normal(size=(30, DIM)), start=1):
        table.update(rows, np.float32([gradient]), step, 1.0)
        z += gradient - (np.sqrt(n + gradient**2) - np.sqrt(n)) / rate * weights
        n += gradient**2
        weights = np.where(np.abs(z) <= l1, 0, -(z - np.sign(z) * l1) / (np.sqrt(n) / rate + l2))
        np.testing.assert_allclose(table.vectors(rows)[0], weights, atol=1e-5)
        zeros += (table.vectors(rows) == 0).sum()
    assert 0 < zeros < 30 * DIM


def test_cutting_the_rate_does_not_shrink_ftrl_weights():
    table = new_table(RowOptimizer("ftrl", 0.3, first_squares=0.01))
    rows = table.lookup(np.uint64([5]), np.ones(1), 1)
    table.update(rows, np.ones((1, DIM), np.float32), 1, 1.0)
    before = table.vectors(rows)
    table.update(rows, np.zeros((1, DIM), np.float32), 2, 0.1)
    np.testing.assert_allclose(table.vectors(rows), before, rtol=1e-5)


def test_the_memory_cap_drops_the_same_least_recent_rows_on_any_number_of_workers():
    steps = np.random.default_rng(0).integers(1, 2**64, (20, 100), np.uint64)
    cap = 500 * new_table().rows.row_bytes

    def survivors(team):
        table = new_table()
        first, last = routing.key_range(team.rank, team.size)
        for step, keys in enumerate(steps, start=1):
            mine = keys[(keys >= first) & (keys <= last)]
            table.lookup(mine, np.ones(len(mine)), step)
            evict(
                [table.rows],
                Embeddings(max_memory=cap),
                step,
                team.sum(np.float64([table.rows.bytes]))[0],
                team,
            )
            assert team.sum(np.float64([table.rows.bytes]))[0] <= cap
        return set(table.rows.keys.tolist())

    kept = survivors(Communicator())
    assert set(steps[-4:].ravel().tolist()) < kept < set(steps[-5:].ravel().tolist())
    assert set.union(*on_threads(3, survivors)) == kept


def test_rows_go_when_they_have_been_idle_for_long_enough():
    table = new_table()
    for step in range(1, 9):
        table.lookup(np.uint64([1, 100 + step]), np.ones(2), step)
        evict([table.rows], Embeddings(max_idle_steps=3), step, 0, Communicator())
    assert sorted(table.rows.keys.tolist()) == [1, 106, 107, 108]
