"""Deltas against whole checkpoints, and children that have more features than their parents."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from starloom.errors import DamagedError, SpecError
from starloom.feed.optimizers import RowOptimizer
from starloom.feed.rows import recency_at
from starloom.feed.table import Table
from starloom.spec.loading import load_spec
from starloom.spec.manifest import Manifest, Position
from starloom.spec.work import Export, Predict
from starloom.storage.checkpoints import Checkpoint, write_manifest, write_parts
from tests.support.engine import STORES, assert_same_state, run_inline, state_of
from tests.support.samples import FEATURES, clicks, spec_for
from tests.support.samples import write_parts as write_samples

_STEP = st.tuples(st.sets(st.integers(1, 40), max_size=12), st.sampled_from(["", "", "evict", "save"]))


def contents(*tables):
    """By key, whichever table holds a row."""
    return [
        {
            key: (step, values.tobytes())
            for t in tables
            for key, step, values in zip(*getattr(t, kind).contents(), strict=True)
        }
        for kind in ("rows", "candidates")
    ]


@given(st.lists(_STEP, min_size=1, max_size=25), st.integers(1, 3))
def test_any_chain_of_deltas_restores_the_table_as_it_was_on_any_number_of_workers(
    tmp_path_factory, steps, workers
):
    optimizer, folder = RowOptimizer.of(load_spec(spec_for("x")).spec), tmp_path_factory.mktemp("chain")
    table, saved, since, pending = Table(2, optimizer, min_count=2), None, 0, None

    def finish():
        """Written only after later steps have changed the table."""
        nonlocal saved
        pieces, held, expected, step = pending
        url, store = f"{folder}/{step}/manifest.json", STORES.at(str(folder))
        parts = list(write_parts(store, url, 0, pieces))
        for frozen in held:
            frozen.release()
        ref = write_manifest(
            store, url, Manifest(follows=saved and saved.identity, position=Position(), parts=parts)
        )
        saved = ref.model_copy(update={"beneath": saved.layers if saved else []})
        shares = [Table(2, optimizer) for _ in range(workers)]
        for rank, share in enumerate(shares):
            list(share.load(Checkpoint(STORES, saved).layers, rank, workers))
        assert contents(*shares) == expected

    for step, (ids, action) in enumerate([*steps, (set(), "save")], start=1):
        keys = np.array(sorted(ids), np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        rows = table.lookup(keys, np.ones(len(keys), np.int32), step)
        table.update(rows, np.full((len(keys), 2), step, np.float32), step, 1.0)
        if action and pending:
            pending = finish()
        if action == "evict":
            for store in (table.rows, table.candidates):
                store.evict(recency_at(max(1, step - 2)) + 2**31)
        elif action == "save":
            pending, since = (*table.freeze(0, 1, since), contents(table), step), step
    finish()


@pytest.fixture(scope="module")
def hours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hours")
    return [write_samples(folder / str(hour), clicks(640, seed=hour, users=3000)) for hour in range(3)]


def test_a_chain_equals_one_whole_checkpoint_bit_for_bit_and_so_does_its_export(hours, tmp_path):
    def spec(samples):
        features = {name: FEATURES[name] for name in ("categorical", "multi_valued", "sequence")}
        limits = {"min_count": 2, "max_idle_steps": 15}
        return spec_for(
            samples, features=features, embeddings=limits, training={"shuffle": False, "optimizer": "adam"}
        )

    chained = None
    for hour in hours:
        chained = run_inline(spec(hour), tmp_path, base=chained).checkpoint
    whole = run_inline(spec(hours), tmp_path).checkpoint
    assert (len(chained.beneath), whole.beneath, Checkpoint(STORES, chained).floor("table-4") > 0) == (
        2,
        [],
        True,
    )
    assert_same_state(whole, chained)

    run_inline(spec(hours), tmp_path, Export(model="m@1", destination=str(tmp_path)), base=chained)
    assert_same_state(whole, f"{tmp_path}/m/1/manifest.json")

    with pytest.raises(DamagedError, match="does not follow"):
        _ = Checkpoint(STORES, chained.model_copy(update={"beneath": chained.beneath[:1]})).layers


def test_a_delta_holds_only_the_rows_that_changed(hours, tmp_path):
    features = {"categorical": ["user"]}
    parent = run_inline(spec_for(hours, features=features), tmp_path).checkpoint
    few = write_samples(tmp_path / "few", clicks(64, users=5))
    child = run_inline(spec_for(few, features=features), tmp_path, base=parent).checkpoint
    assert len(state_of(child.url)["table-4/keys"]) == 5
    assert len(state_of(child)["table-4/keys"]) > 1000


def scores(source, checkpoint, folder):
    run_inline(
        source, folder, Predict(model="m@1", samples="samples", output=f"{folder}/s.parquet"), base=checkpoint
    )
    return pq.read_table(Path(folder, "s.parquet"))["score"].to_numpy()


@pytest.mark.parametrize("kind", ["deepfm", "dlrm", "din"])
def test_added_features_keep_what_was_learnt(hours, tmp_path, kind):
    fewer = spec_for(
        hours[0], model={"kind": kind}, features=FEATURES | {"categorical": ["item"]}, training={"epochs": 3}
    )
    more = fewer | {"features": FEATURES | {"numeric": ["weight", "price"]}}
    more["training"] = {"batch_size": 64, "learning_rate": 1e-9}
    parent = run_inline(fewer, tmp_path).checkpoint
    child = run_inline(more, tmp_path, base=parent, base_spec=load_spec(fewer).spec).checkpoint
    before, after = state_of(parent), state_of(child)
    kept = np.isin(after["table-4/keys"], before["table-4/keys"])
    assert not kept.all()
    np.testing.assert_allclose(after["table-4/weights"][kept], before["table-4/weights"], atol=1e-6)
    np.testing.assert_allclose(scores(more, child, tmp_path), scores(fewer, parent, tmp_path), atol=0.02)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": FEATURES | {"numeric": []}}, 'features: "price" is missing'),
        ({"features": FEATURES | {"categorical": ["item", "user"]}}, "features: their order differs"),
        (
            {"features": FEATURES | {"categorical": [{"name": "user", "dim": 8}, "item"]}},
            'dim or size of "user"',
        ),
        ({"model": {"kind": "dcn_v2"}}, "model.kind: this differs from the parent m@1"),
        ({"training": {"optimizer": "adam"}}, "training.optimizer"),
        ({"data": {"label": "bought"}}, "data.label"),
    ],
)
def test_a_change_that_does_not_fit_is_refused_by_name(change, message):
    with pytest.raises(SpecError, match=message):
        load_spec(spec_for("x", **change)).spec.check_continues(load_spec(spec_for("x")).spec, "m@1")
