"""Tasks on real workers: agreement, resuming, input, and what goes wrong."""

import sys

import keras
import numpy as np
import pyarrow as pa
import pytest
import yaml

from starloom.errors import DivergedError, SpecError
from starloom.spec.loading import load_any
from starloom.spec.resources import Resources
from starloom.spec.work import Evaluate, Export
from starloom.storage.checkpoints import Checkpoint, find_manifest
from starloom.storage.folder import FolderStore
from starloom.training.descent import start_afresh
from tests.support import tasks
from tests.support.engine import STORES, assert_same_state, launch, run_inline, run_workers, state_of
from tests.support.samples import write_parts
from tests.support.tasks import ROWS, Points, points, spec_for

#: Wide enough for its gradient to go in two pieces.
WIDE = [520, 520, 520]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setitem(sys.modules, "tasks", tasks)
    monkeypatch.delenv("RANK", raising=False)


def train(folder, *arguments, resume=(), **sections):
    source = spec_for(folder, *arguments, **sections)
    run = run_inline if source["resources"]["workers"] == 1 else run_workers
    return run(source, folder, code=tasks.code(), resume=list(resume))


def weights_of(result):
    return {name: array for name, array in state_of(result.checkpoint).items() if name.startswith("model/")}


def assert_close(first, second, tolerance=1e-5):
    for name, array in weights_of(first).items():
        np.testing.assert_allclose(weights_of(second)[name], array, atol=tolerance, err_msg=name)


def checkpoint_within(result, rows):
    """Its first that lies amid an epoch."""
    folder = result.checkpoint.url.rsplit("/", 2)[0]
    for number in range(1, 100):
        ref, manifest = find_manifest(FolderStore(0), f"{folder}/checkpoint-{number}/manifest.json")
        if 0 < manifest.position.offset < rows and manifest.position.step > 4:
            return ref
    raise AssertionError


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return run_workers(
        spec_for(folder, {"widths": WIDE}, training={"batch_size": 101}), folder, code=tasks.code()
    )


@pytest.mark.parametrize("options", [{}, {"convolves": True}])
def test_one_worker_trains_as_keras_does(tmp_path, options):
    """An epoch is 32 steps at once, then 8, and then one of three rows."""
    training = {
        "shuffle": False,
        "momentum": 0.5,
        "batch_size": 5,
        "schedule": "linear",
        "learning_rate": 0.02,
    }
    result = train(tmp_path, options, training=training)
    start_afresh(0, "float32")
    model, rate = Points(**options).model(), keras.optimizers.schedules.PolynomialDecay(0.02, 82, 0)
    model.compile(keras.optimizers.SGD(rate, 0.5), Points().loss, metrics=["accuracy"])
    model.fit(*points(), batch_size=5, epochs=2, shuffle=False, verbose=0)
    for weight in model.weights:
        np.testing.assert_allclose(weights_of(result)[f"model/model/{weight.path}:0"], weight, atol=1e-5)
    x, y = points(51, seed=1)
    assert result.metrics["accuracy"] == pytest.approx(np.mean(np.argmax(model(x), 1) == y))
    assert result.metrics["loss"] == pytest.approx(np.mean(Points().loss(y, model(x))), rel=1e-5)
    assert (result.samples, sum(result.shares.values())) == (2 * ROWS, pytest.approx(1, abs=0.01))
    assert result.shares.keys() == {"input", "compute", "communication", "checkpoints"}


@pytest.mark.parametrize(
    ("workers", "sections", "tolerance"),
    [
        (3, {"training": {"micro_batch_size": 17}}, 1e-5),
        (4, {"communication": {"allreduce": "torus2d", "compression": "fp16"}}, 2e-4),
        (2, {"communication": {"compression": "topk", "density": 1}, "training": {"recompute": True}}, 1e-5),
    ],
)
def test_several_workers_match_one(alone, tmp_path, workers, sections, tolerance):
    """The last batch has one row, so some workers get none."""
    sections = sections | {"training": {"batch_size": 101} | sections.get("training", {})}
    result = train(tmp_path, {"widths": WIDE}, workers, **sections)
    assert_close(alone, result, tolerance)
    assert result.metrics == pytest.approx(alone.metrics, rel=1e-3)
    assert result.shares["communication"] > 0


def test_four_bit_gradients_learn_about_as_much(alone, tmp_path):
    result = train(
        tmp_path, {"widths": WIDE}, 2, training={"batch_size": 101}, communication={"compression": "int4"}
    )
    assert result.metrics != alone.metrics
    assert result.metrics["train_loss"] == pytest.approx(alone.metrics["train_loss"], rel=0.05)


def test_resuming_amid_an_epoch_changes_no_bit_and_a_resize_keeps_the_residuals(tmp_path):
    options = {"noisy": True, "source": "decode", "pause": 0.03}
    sections = {
        "training": {
            "optimizer": "lamb",
            "learning_rate": 0.01,
            "batch_size": 20,
            "schedule": "one_cycle",
            "smoothout": 0.01,
        },
        "communication": {"compression": "topk", "density": 0.1},
        "checkpoints": {"every": "1ms"},
    }
    whole = train(tmp_path, options, 2, **sections)
    amid = checkpoint_within(whole, ROWS)
    assert_same_state(whole.checkpoint, train(tmp_path, options, 2, resume=[amid], **sections).checkpoint)

    def residuals(ref):
        return [part["residual-0"] for part in Checkpoint(STORES, ref).arrays("exchange")]

    # Plain SGD's weights move by all that is applied. With the residuals, they show every gradient.
    sections["training"] = {"batch_size": 20, "learning_rate": 1e-3, "epochs": 1}
    before = train(tmp_path, {"source": "decode", "pause": 0.03}, 2, **sections)
    after = train(tmp_path, resume=[amid := checkpoint_within(before, ROWS)], **sections)
    assert (len(residuals(amid)), len(residuals(after.checkpoint))) == (2, 1)

    def settled(result):
        names = [
            f"model/model/sequential/{layer}/{v}:0" for layer in ("dense", "last") for v in ("kernel", "bias")
        ]
        return np.concatenate([weights_of(result)[name].ravel() for name in names]) - 1e-3 * sum(
            residuals(result.checkpoint)
        )

    assert abs(settled(after) - settled(before)).max() < 0.02 * abs(1e-3 * residuals(amid)[1]).max()


def test_processes_threads_and_tables_give_the_same_batches(tmp_path):
    x, y = points()
    table = write_parts(tmp_path / "table", pa.table({"x": list(x), "y": y}), [100, 3, 100])
    plain = train(tmp_path, training={"shuffle": False})
    for options, data in [
        ({"source": "decode"}, {"decoders": 3}),
        ({"source": "tensorflow"}, {}),
        ({"source": "table"}, {"train": table, "validation": [], "window": {"rows": 64}}),
    ]:
        source = spec_for(tmp_path, options, data=data, training={"shuffle": False})
        assert_close(plain, run_workers(source, tmp_path, code=tasks.code()), 0)


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ("raise", "error", "Worker 1 raised KeyError: 'no such picture'"),
        ("stall", "stall", "The others wait for worker 1."),
        ("drift", "input", 'worker 1 has drifted from the others in "sequential/last/kernel"'),
    ],
)
def test_a_fault_on_one_rank_ends_the_job_and_is_named(tmp_path, fault, cause, words):
    patience = {"stall_timeout": 8 if fault == "stall" else 600}
    source = spec_for(tmp_path, {"source": "decode", "fault": fault}, 2, resources=patience)
    failure = launch(source, tmp_path, code=tasks.code()).failure
    assert (failure.cause, words in failure.message) == (cause, True), failure.message


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"options": {"fault": "mean"}}, SpecError, "must give each row's loss"),
        ({"options": {"width": 3}}, SpecError, "unexpected keyword argument 'width'"),
        ({"task": "tasks:points"}, SpecError, "must be a subclass"),
        ({"task": "tasks:Task"}, SpecError, "must define data, loss, model"),
        (
            {"training": {"optimizer": "sgd", "learning_rate": 1e30}},
            DivergedError,
            r"The loss is (NaN|inf) by step 2",
        ),
    ],
)
def test_a_mistake_in_a_task_is_named(tmp_path, changes, error, words):
    with pytest.raises(error, match=words):
        run_inline(spec_for(tmp_path) | changes, tmp_path)


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        (
            {"communication": {"compression": "topk"}, "training": {"precision": "mixed_float16"}},
            "cannot take back",
        ),
        ({"communication": {"compression": "topk"}, "training": {"noise_every": 5}}, "whole gradient"),
        ({"communication": {"compression": "topk", "allreduce": "ring"}}, "sums no buckets"),
        ({"communication": {"density": 0.1}}, "is for `compression: topk`"),
        ({"communication": {"allreduce": "direct"}, "resources": {"gpu": True}}, "host memory"),
        ({"training": {"scaling": "linear"}}, "go together"),
        ({"training": {"schedule": "cyclical"}}, "go together"),
        ({"training": {"schedule": "one_cycle", "warmup": 5}}, "rises by itself"),
        ({"training": {"optimizer": "adam", "momentum": 0.9}}, "is for sgd and lars"),
        ({"training": {"warm_up": 5}}, 'Did you mean "warmup"'),
    ],
)
def test_options_that_cannot_work_together_are_refused_before_the_start(sections, words):
    with pytest.raises(SpecError, match=words):
        load_any({"name": "n", "task": "a:B"} | sections)


def test_a_version_is_evaluated_exported_and_continued_through_the_server(client, tmp_path):
    (tmp_path / "tasks.py").write_text(tasks.code()["tasks.py"])
    (path := tmp_path / "points.yaml").write_text(yaml.safe_dump(source := spec_for(tmp_path)))
    first = client.wait(client.train(path).id)
    samples = client.pin([source["data"]["validation"]])
    evaluation = client.wait(
        client.start(Evaluate(model=first.model, samples=samples), Resources(workers=2)).id
    )
    assert evaluation.result.metrics["loss"] == pytest.approx(first.result.metrics["loss"], rel=1e-5)
    export = client.wait(
        client.start(Export(model=first.model, destination=str(tmp_path), layout="portable")).id
    )
    x, y = points(51, seed=1)
    outputs = keras.saving.load_model(f"{export.result.output}/model.keras")(x)
    assert np.mean(np.argmax(outputs, 1) == y) == pytest.approx(first.result.metrics["accuracy"])

    source["training"] |= {"parent": "points@1", "learning_rate": 1e-9, "epochs": 1}
    path.write_text(yaml.safe_dump(source))
    child = client.version(client.wait(client.train(path).id).model)
    assert (child.parent, child.metrics["loss"]) == ("points@1", pytest.approx(first.result.metrics["loss"]))
    assert client.pin_version("points@1").served
    copy = client.wait(client.start(Export(model=child.model, destination=str(tmp_path / "copy"))).id)
    assert state_of(f"{copy.result.output}/manifest.json").keys() == state_of(first.result.checkpoint).keys()
    with pytest.raises(SpecError, match='"points" is a supervised model, and this is a command'):
        client.train({"name": "points", "command": "true"})
