"""Models learn, stop early, continue from parents and predict. One worker, in this process."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from keras import layers, ops

from starloom.errors import DivergedError, SpecError
from starloom.feed.network import build_replica
from starloom.spec.loading import load_spec
from starloom.spec.work import Evaluate, Predict
from starloom.storage.checkpoints import find_manifest
from starloom.storage.folder import FolderStore
from tests.support.engine import assert_same_state, run_inline, run_workers, state_of
from tests.support.reference import pairwise_auc
from tests.support.samples import clicks, spec_for, write_parts


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("clicks")
    return write_parts(root / "train", clicks(6400)), write_parts(
        root / "validation", clicks(2000, seed=1), [700, 1300]
    )


def best_auc():
    """Of the logits that the validation clicks were drawn from."""
    table = clicks(2000, seed=1)
    return pairwise_auc(table["seconds"].to_numpy(), table["click"].to_numpy(), np.ones(2000))


@pytest.mark.parametrize(
    ("model", "training"),
    [
        ({"kind": "lr"}, {"optimizer": "ftrl"}),
        ({"kind": "deepfm", "dropout": 0.2, "batch_norm": True}, {}),
        ({"kind": "dcn_v2"}, {"optimizer": "adam", "epochs": 2}),
        ({"kind": "dlrm"}, {}),
        ({"kind": "din"}, {}),
    ],
)
def test_built_in_models_come_close_to_the_truth(data, tmp_path, model, training):
    metrics = run_inline(spec_for(*data, model=model, training=training), tmp_path).metrics
    assert metrics["auc"] > best_auc() - 0.05
    assert metrics["calibration"] == pytest.approx(1, abs=0.12)


def test_din_attends_to_the_history_that_matches_the_candidate(tmp_path):
    table = clicks(20_000, items=8)
    seen = [row["item"] in row["history"][-4:] for row in table.select(["item", "history"]).to_pylist()]
    table = table.drop(["click"]).append_column("click", pa.array(seen))
    data = (
        write_parts(tmp_path / "train", table[:18_000]),
        write_parts(tmp_path / "validation", table[18_000:]),
    )
    assert (
        run_inline(spec_for(*data, model={"kind": "din", "embedding_dim": 8}), tmp_path).metrics["auc"] > 0.97
    )


def test_wild_numbers_train_without_scaling_by_hand(tmp_path):
    random = np.random.default_rng(0)
    a, b, missing = random.normal(size=8000), random.normal(size=8000), random.random(8000) < 0.2
    table = pa.table(
        {
            "bytes": pa.array(np.exp(6 * a), mask=missing),
            "at": pa.array((1.7e9 + 600 * b).astype(int), pa.timestamp("s")),
            "click": np.where(missing, 2, a) + b > 0.4,
        }
    )
    data = write_parts(tmp_path / "train", table[:6400]), write_parts(tmp_path / "validation", table[6400:])
    source = spec_for(*data, features={"numeric": ["bytes", "at"]}, model={"kind": "dcn_v2"})
    assert run_inline(source, tmp_path).metrics["auc"] > 0.99


def two_heads(inputs, width):
    """Leaves `tags` and the history's ids unused."""
    length = ops.sum(inputs["history_mask"], axis=1, keepdims=True)
    joined = ops.concatenate(
        [inputs["user"], inputs["item"], inputs["price"], inputs["price_missing"], length], axis=1
    )
    hidden = layers.Dense(width, activation="relu")(joined)
    return {"seconds": layers.Dense(1)(hidden), "click": layers.Dense(1)(hidden)[:, 0]}


def one_head(inputs):
    return {"clicked": layers.Dense(1)(inputs["user"])}


def test_a_users_model_learns_several_labels_and_predicts_each(data, tmp_path):
    model = {
        "kind": "tests.test_models:two_heads",
        "options": {"width": 32},
        "losses": {"seconds": {"kind": "mse"}},
    }
    source = spec_for(
        *data, data={"label": ["click", "seconds"], "user": "user"}, model=model, training={"epochs": 2}
    )
    trained = run_inline(source, tmp_path)
    assert trained.metrics["auc"] > best_auc() - 0.05
    assert trained.metrics["user_auc"] > 0.75
    assert trained.metrics["seconds/mse"] < 0.5

    work = Predict(model="m@1", samples="samples", output=str(tmp_path / "scores.parquet"), keep=["seconds"])
    run_inline(source, tmp_path, work, [data[1]], base=trained.checkpoint)
    scores = pq.read_table(work.output)
    assert scores.column_names == ["seconds", "score", "score_seconds"]
    errors = scores["seconds"].to_numpy() - scores["score_seconds"].to_numpy()
    assert np.mean(errors**2) == pytest.approx(trained.metrics["seconds/mse"], rel=1e-4)


def test_a_model_that_forgets_a_label_is_told_so(data, tmp_path):
    with pytest.raises(
        SpecError, match=r"must return a logit for each of \['click'\], and returned \['clicked'\]"
    ):
        run_inline(spec_for(*data, model={"kind": "tests.test_models:one_head"}), tmp_path)


def manifests_of(result):
    folder = result.checkpoint.url.removesuffix(result.checkpoint.path)
    found = [
        find_manifest(FolderStore(0), f"{folder}attempt-1/checkpoint-{n}/manifest.json")
        for n in range(1, 400)
    ]
    return [pair for pair in found if pair]


def test_early_stopping_cuts_the_rate_then_stops_and_keeps_the_best_epoch(data, tmp_path):
    """An id for each row lets the model learn its training rows by heart."""
    small = write_parts(tmp_path / "small", clicks(640, seed=2))
    settings = {"features": {"categorical": ["user", "item", "row"]}, "checkpoints": {"every": "1ms"}}
    source = spec_for(small, data[1], training={"epochs": 50, "patience": 2}, **settings)
    result = run_inline(source, tmp_path)

    last, manifest = manifests_of(result)[-1]
    assert manifest.position.rate_was_cut
    assert result.epochs < manifest.position.epoch < 20
    assert result.samples == 640 * result.epochs
    assert state_of(last)["optimizer/optimizer/adagrad/learning_rate:0"] == pytest.approx(0.005)
    work = Evaluate(model="m@1", samples="samples")
    assert (
        run_inline(source, tmp_path, work, [data[1]], base=result.checkpoint).metrics["auc"]
        == result.metrics["auc"]
    )
    assert run_inline(source, tmp_path, resume=[last]).checkpoint == result.checkpoint


def test_a_child_goes_on_exactly_where_its_parent_ended(data, tmp_path):
    settings = {
        "model": {"dropout": 0.3, "batch_norm": True},
        "training": {"shuffle": False, "optimizer": "adam"},
    }
    parent = run_inline(spec_for(data[0], **settings), tmp_path)
    child = run_inline(spec_for(data[0], **settings), tmp_path, base=parent.checkpoint)
    settings["training"]["epochs"] = 2
    assert_same_state(run_inline(spec_for(data[0], **settings), tmp_path).checkpoint, child.checkpoint)


def test_dropout_draws_anew_at_each_step_and_on_each_worker():
    spec = load_spec(spec_for("x", features={"categorical": ["a"]}, model={"dropout": 0.5})).spec
    replica = build_replica(spec)
    batch = (
        {"ids_4": np.ones((64, 1, 4), "f")},
        {"labels": np.ones((64, 1), "f"), "weights": np.ones(64, "f")},
    )
    losses = [
        replica.gradients(*batch, (64, 64), step, rank)[1][-1]
        for step, rank in [(1, 0), (2, 0), (1, 1), (1, 0)]
    ]
    assert len(set(losses)) == 3
    assert losses[0] == losses[3]


def test_prediction_keeps_order_reads_unknown_ids_as_missing_and_agrees_across_workers(data, tmp_path):
    source = spec_for(data[0], features={"categorical": ["user", "item"]})
    trained = run_inline(source, tmp_path)
    # More rows than a batch, so that an unknown id which got a row would score differently later.
    users = ["u1", "stranger", None] * 4000
    table = pa.table({"n": np.arange(12_000), "user": users, "item": [3] * 12_000})
    folder = write_parts(tmp_path / "new", table, [5, 0, 9000, 2995], row_group_size=4000)

    outputs = []
    for workers, run in ((1, run_inline), (2, run_workers)):
        work = Predict(
            model="m@1", samples="samples", output=str(tmp_path / f"{workers}.parquet"), keep=["n", "user"]
        )
        run(source | {"resources": {"workers": workers}}, tmp_path, work, [folder], base=trained.checkpoint)
        outputs.append(pq.read_table(work.output))
        assert outputs[-1].drop(["score"]) == table.drop(["item"])
    known, unknown, missing = outputs[0]["score"].to_numpy().reshape(-1, 3).T
    np.testing.assert_allclose(unknown, missing[0], atol=1e-6)
    assert abs(known[0] - missing[0]) > 0.01
    np.testing.assert_allclose(outputs[1]["score"], outputs[0]["score"], atol=1e-6)


def test_a_loss_that_turns_nan_names_the_step_and_its_files(tmp_path):
    table = clicks(256)
    seconds = np.where(np.arange(256) == 150, 1e30, 0)
    folder = write_parts(
        tmp_path / "clicks", table.drop(["seconds"]).append_column("seconds", [seconds]), [128, 64, 64]
    )
    model = {"losses": {"seconds": {"kind": "mse"}}}
    with pytest.raises(DivergedError, match=r"at step 3, on rows from \S*/part-1\.parquet\. "):
        run_inline(
            spec_for(folder, data={"label": "seconds"}, model=model, training={"shuffle": False}), tmp_path
        )


def test_default_settings_learn_real_ratings(public_data, tmp_path):
    folder = public_data / "movietweetings"
    source = {
        "name": "ratings",
        "data": {
            "train": str(folder / "train.csv"),
            "validation": str(folder / "validation.csv"),
            "label": "liked",
        },
        "features": {
            "categorical": ["user_id", "movie_id"],
            "multi_valued": [{"name": "genres", "separator": "|"}],
            "numeric": ["year"],
        },
    }
    assert run_inline(source, tmp_path).metrics["auc"] >= 0.76
