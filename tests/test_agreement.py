"""Any number of workers computes the same model as one plain process would."""

import numpy as np
import pyarrow as pa
import pytest

from starloom.feed.keys import keys_of, salt_of
from starloom.spec.loading import load_spec
from starloom.storage.checkpoints import find_manifest
from starloom.storage.folder import FolderStore
from tests.support import reference
from tests.support.engine import assert_same_state, run_inline, run_workers, state_of
from tests.support.samples import clicks, spec_for, write_parts

#: The last batch has two rows, so one of three workers has none.
SIZES = [1, 250, 0, 7, 192]


@pytest.fixture(scope="module")
def table():
    return clicks(sum(SIZES))


@pytest.fixture(scope="module")
def folder(table, tmp_path_factory):
    return write_parts(tmp_path_factory.mktemp("clicks"), table, SIZES, row_group_size=100)


@pytest.mark.parametrize(
    ("workers", "shared_memory", "optimizer", "rate"),
    [
        (1, True, "sgd", 0.5),
        (1, True, "adam", 0.003),
        (1, True, "adagrad", 0.05),
        (2, True, "adagrad", 0.05),
        (2, False, "adam", 0.003),
        (3, True, "adagrad", 0.05),
        (3, False, "adagrad", 0.05),
    ],
)
def test_workers_agree_with_a_plain_reference(
    table, folder, tmp_path, workers, shared_memory, optimizer, rate
):
    source = spec_for(
        folder,
        data={"weight": "weight"},
        model={"embedding_l2": 0.001},
        training={"optimizer": optimizer, "learning_rate": rate, "shuffle": False, "epochs": 2},
        resources={"workers": workers, "shared_memory": shared_memory},
    )
    result = (run_workers if workers > 1 else run_inline)(source, tmp_path)

    rows, dense = reference.train(load_spec(source).spec, table)
    state = state_of(result.checkpoint)
    assert result.samples == 2 * len(table)
    assert state["table-4/keys"].tolist() == sorted(rows)
    np.testing.assert_allclose(
        state["table-4/weights"], [rows[key] for key in sorted(rows)], rtol=0, atol=1e-5
    )
    for path, weights in dense.items():
        np.testing.assert_allclose(state[f"dense/model/{path}:0"], weights, rtol=0, atol=1e-5, err_msg=path)


def test_shuffling_admission_and_eviction_do_not_depend_on_the_workers(tmp_path):
    folder = write_parts(tmp_path / "clicks", clicks(1500, users=600), [900, 3, 597], row_group_size=200)
    settings = {
        "features": {"categorical": ["user", {"name": "item", "dim": 8}], "multi_valued": ["tags"]},
        "embeddings": {"min_count": 2, "max_idle_steps": 15, "max_memory": "20kB"},
        # The model is wide enough for its gradient to go through Horovod's allreduce.
        "model": {"hidden": [600, 500]},
        "training": {"shuffle": {"rows": 300, "streams": 4}, "optimizer": "ftrl", "dense_optimizer": "sgd"},
    }
    one = run_inline(spec_for(folder, **settings), tmp_path)
    three = run_workers(
        spec_for(folder, **settings, resources={"workers": 3, "shared_memory": False}), tmp_path
    )

    assert_same_state(one.checkpoint, three.checkpoint, 1e-5)
    state = state_of(one.checkpoint)
    assert 0 < len(state["candidates-4/keys"]) + len(state["table-4/keys"]) < 500


@pytest.mark.parametrize("sizes", [[2], [1, 0, 130, 2, 31]])
def test_every_row_counts_once_in_every_epoch(tmp_path, sizes):
    """Each row has an id of its own that is never admitted, so its count says how often it was trained."""
    rows = sum(sizes)
    folder = write_parts(tmp_path / "clicks", clicks(rows), sizes, row_group_size=50)
    source = spec_for(
        folder,
        folder,
        features={"categorical": ["row"]},
        embeddings={"min_count": 1000},
        training={"epochs": 3, "batch_size": 32, "shuffle": {"rows": 40}},
        resources={"workers": 3},
    )
    result = run_workers(source, tmp_path)

    state = state_of(result.checkpoint)
    assert result.samples == 3 * rows
    assert state["candidates-4/keys"].tolist() == sorted(
        keys_of(pa.array(range(rows)), salt_of("row")).tolist()
    )
    assert state["candidates-4/counts"].ravel().tolist() == [3] * rows


def test_a_checkpoint_of_two_workers_goes_on_with_one_or_three(folder, tmp_path):
    """Adam's moments, its step and the admission counts must all arrive, or the runs would part."""

    def source(workers):
        training = {"optimizer": "adam", "epochs": 2}
        sections = {
            "embeddings": {"min_count": 9},
            "checkpoints": {"every": "1ms"},
            "resources": {"workers": workers},
        }
        return spec_for(folder, training=training, **sections)

    whole = run_workers(source(2), tmp_path)
    early, manifest = find_manifest(
        FolderStore(0),
        whole.checkpoint.url.replace(whole.checkpoint.path, "attempt-1/checkpoint-1/manifest.json"),
    )
    assert manifest.position.epoch == 0
    assert 0 < manifest.position.offset < sum(SIZES)
    assert np.abs(state_of(early)["state-4/state"]).sum() > 0

    for resumed in (
        run_inline(source(1), tmp_path, resume=[early]),
        run_workers(source(3), tmp_path, resume=[early]),
    ):
        assert resumed.samples == whole.samples
        assert_same_state(whole.checkpoint, resumed.checkpoint, 1e-5)
        np.testing.assert_allclose(
            state_of(resumed.checkpoint)["state-4/state"],
            state_of(whole.checkpoint)["state-4/state"],
            rtol=1e-2,
            atol=1e-9,
        )
