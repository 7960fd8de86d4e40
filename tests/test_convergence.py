"""Optimizers and schedules against their papers' formulas, the noise scale, and mixed precision."""

import math
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from starloom.errors import SpecError
from starloom.spec.loading import load_any
from starloom.spec.supervised import TaskTraining
from starloom.supervised import Task
from starloom.supervised.batches import Batches
from starloom.supervised.learner import TaskLearner
from starloom.training.communicator import Communicator
from starloom.training.descent import Descent, start_afresh
from starloom.training.optimizers import optimizer_for
from starloom.training.schedules import Rate, multiplier
from tests.support import samples, tasks
from tests.support.engine import run_inline, run_workers, silent, state_of

RATE, DECAY, norm = 0.1, 0.01, np.linalg.norm


@pytest.fixture(autouse=True)
def usual_precision(monkeypatch):
    monkeypatch.setitem(sys.modules, "tasks", tasks)
    yield
    keras.config.set_dtype_policy("float32")


def sgd(w, g, state, step, decay):
    state["v"] = 0.9 * state.get("v", 0) - RATE * g
    return w * (1 - RATE * decay) + state["v"]


def adagrad(w, g, state, step, decay):
    state["s"] = state.get("s", 0.1) + g * g
    return w * (1 - RATE * decay) - RATE * g / np.sqrt(state["s"])


def adam_direction(g, state, step):
    state["m"], state["v"] = 0.9 * state.get("m", 0) + 0.1 * g, 0.999 * state.get("v", 0) + 0.001 * g * g
    return state["m"] / (1 - 0.9**step) / (np.sqrt(state["v"] / (1 - 0.999**step)) + 1e-7)


def adam(w, g, state, step, decay):
    return w - RATE * (adam_direction(g, state, step) + decay * w)


def lars(w, g, state, step, decay):
    local = 0.001 * norm(w) / (norm(g) + decay * norm(w))
    state["v"] = 0.9 * state.get("v", 0) + RATE * local * (g + decay * w)
    return w - state["v"]


def lamb(w, g, state, step, decay):
    r = adam_direction(g, state, step) + decay * w
    return w - RATE * (norm(w) / norm(r) if w.ndim > 1 else 1) * r


@pytest.mark.parametrize("rule", [sgd, adagrad, adam, lars, lamb])
def test_an_optimizer_follows_its_paper(rule):
    random = np.random.default_rng(0)
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(3, bias_initializer="random_normal")])
    recipe = TaskTraining(optimizer=rule.__name__, weight_decay=DECAY, momentum=0.9 if rule is sgd else None)
    optimizer, variables = optimizer_for(model, recipe, RATE), model.trainable_variables
    first = expected = [np.float64(variable.numpy()) for variable in variables]
    states = [{}, {}]
    for step in range(1, 6):
        gradients = [random.normal(size=w.shape) for w in expected]
        optimizer.apply([tf.constant(g, tf.float32) for g in gradients], variables)
        expected = [
            rule(w, g, s, step, DECAY * (w.ndim > 1))
            for w, g, s in zip(expected, gradients, states, strict=True)
        ]
    for variable, was, wanted in zip(variables, first, expected, strict=True):
        assert norm(variable.numpy() - wanted) < 1e-3 * norm(wanted - was)


def smith_triangle(step, stepsize, base, peak):
    cycle = math.floor(1 + step / (2 * stepsize))
    return base + (peak - base) * max(0, 1 - abs(step / stepsize - 2 * cycle + 1))


LARGE = {"batch_size": 8192, "base_batch_size": 128}


@pytest.mark.parametrize(
    ("settings", "formula"),
    [
        ({}, lambda t: 1),
        ({**LARGE, "scaling": "linear", "warmup": 20}, lambda t: min(64, 1 + 63 * t / 20)),
        ({**LARGE, "scaling": "sqrt", "warmup": 0.25}, lambda t: min(8, 1 + 7 * t / 50)),
        ({"warmup": 9}, lambda t: min(1, (t + 1) / 10)),
        ({"schedule": "cosine"}, keras.optimizers.schedules.CosineDecay(1.0, 200)),
        ({"schedule": "linear"}, keras.optimizers.schedules.PolynomialDecay(1.0, 200, 0.0)),
        (
            {**LARGE, "scaling": "sqrt", "warmup": 20, "schedule": "cosine"},
            keras.optimizers.schedules.CosineDecay(1.0, 180, warmup_target=8.0, warmup_steps=20),
        ),
        ({"schedule": "cyclical", "cycle_steps": 30}, lambda t: smith_triangle(t, 15, 0.1, 1)),
        (
            {"schedule": "one_cycle"},
            lambda t: smith_triangle(t, 90, 0.1, 1) if t < 180 else 0.1 - 0.099 * (t - 180) / 20,
        ),
    ],
)
def test_a_schedule_follows_its_paper(settings, formula):
    found = [multiplier(TaskTraining(**settings), step, 200) for step in range(200)]
    assert found == pytest.approx([float(formula(step)) for step in range(200)], abs=1e-5)


class Mean(Task):
    """A row's gradient is w - x. So at w = 0, |G| is the length of the rows' mean, and S their covariance."""

    def model(self):
        return keras.Sequential([keras.layers.Dense(100, use_bias=False, kernel_initializer="zeros")])

    def data(self, files, training):
        return np.ones((40_000, 1), "f"), np.random.default_rng(0).normal(0.25, 2, (40_000, 100))

    def loss(self, labels, outputs):
        return tf.reduce_sum(tf.square(outputs - labels), 1) / 2


@pytest.mark.parametrize("training", [{"batch_size": 32}, {"batch_size": 256, "micro_batch_size": 45}])
def test_the_noise_scale_of_a_problem_with_a_known_answer(training):
    spec = load_any({"name": "n", "task": "a:B", "training": {"noise_every": 1, **training}}).spec
    batches = Batches(Mean().data(None, True), spec, Communicator(), training=True)
    learner = TaskLearner(Mean(), spec, batches, None, Communicator(), silent())
    learner.begin(None)
    for step, (_, batch) in zip(range(1, 101), learner.batches(0, 0), strict=False):
        learner.step(batch, step, Rate(dense=0.0), np.zeros(3))
    assert learner.validate()["noise_scale"] == pytest.approx(2**2 / 0.25**2, rel=0.1)
    assert learner.validate()["largest_useful_batch"] in (32, 64)


def test_smoothout_takes_the_gradient_at_uniformly_moved_weights_and_leaves_them():
    start_afresh(0, "float32")
    model, recipe = Mean().model(), TaskTraining(optimizer="sgd", smoothout=0.5)
    model.build((None, 50))
    descent = Descent(
        model, None, optimizer_for(model, recipe, 1.0), lambda y, _: tf.reduce_sum(y * y) / 2, recipe
    )

    def gradient(step, rank):
        return (
            descent.differentiate(tf.eye(50), None, tf.ones(2), descent.place(step, rank))
            .gradients[0]
            .numpy()
        )

    noise = gradient(1, 0)
    assert (abs(noise).max(), noise.mean(), noise.var()) == pytest.approx((0.5, 0, 0.25 / 3), abs=0.01)
    assert (np.array_equal(noise, gradient(1, 1)), np.array_equal(noise, gradient(2, 0))) == (True, False)
    assert not model.weights[0].numpy().any()


def test_all_ranks_skip_a_step_in_which_one_overflowed(tmp_path):
    source = tasks.spec_for(
        tmp_path, workers=2, training={"precision": "mixed_float16", "shuffle": False, "epochs": 1}
    )
    x, y = tasks.points(50)
    weights = np.where(np.arange(50) == 49, 1e4, 1)  # which is worker 1's
    np.savez(tmp_path / "train.npz", x, y, weights)
    result = run_workers(source, tmp_path, code=tasks.code())
    start_afresh(0, "float32")
    state = state_of(result.checkpoint)
    for weight in tasks.Points().model().weights:
        assert np.array_equal(state[f"model/model/{weight.path}:0"], weight)
    [scale] = (value for name, value in state.items() if "dynamic_scale" in name)
    assert (result.metrics["skipped_steps"], scale) == (1, 2**14)


@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_trains_nearly_as_float32_does(tmp_path, precision):
    full, mixed = (
        run_inline(tasks.spec_for(tmp_path, training={"precision": each, "batch_size": 29}), tmp_path).metrics
        for each in ("float32", precision)
    )
    assert (mixed["loss"], mixed["loss"] != full["loss"]) == (pytest.approx(full["loss"], rel=0.01), True)


def test_a_range_test_finds_a_rate_below_where_descent_diverges(tmp_path, monkeypatch):
    """On this loss, whose curvature is 1, that is at 2."""
    monkeypatch.setattr(tasks, "Points", Mean)
    source = tasks.spec_for(
        tmp_path, training={"range_test": True, "batch_size": 2000, "learning_rate": 0.01}
    )
    result = run_inline(source, tmp_path)
    assert (result.checkpoint, 0.02 < result.metrics["suggested_rate"] < 0.3) == (None, True)


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    return samples.write_parts(tmp_path_factory.mktemp("clicks"), samples.clicks(2000))


def test_the_recipe_applies_to_a_feed_models_dense_part_on_any_number_of_workers(clicks, tmp_path):
    training = {
        "dense_optimizer": "lamb",
        "schedule": "cosine",
        "warmup": 2,
        "smoothout": 0.01,
        "noise_every": 1,
    }
    one, two = (
        run(
            samples.spec_for(clicks, training=training | {"batch_size": 500}, resources={"workers": n}),
            tmp_path,
        )
        for n, run in ((1, run_inline), (2, run_workers))
    )
    first, second = state_of(one.checkpoint), state_of(two.checkpoint)
    for name in first:  # but the noise is estimated from each worker's own halves
        np.testing.assert_allclose(second[name], first[name], 0.3 if "noise" in name else 1e-3, 1e-3)
    assert one.metrics["noise_scale"] > 0
    frozen = training | {"batch_size": 500, "warmup": 1e9}
    state = state_of(run_inline(samples.spec_for(clicks, training=frozen), tmp_path).checkpoint)
    [bias] = (name for name in state if name.startswith("dense/") and "head_0/bias" in name)
    assert abs(state[bias]) < 1e-6 < 1e-3 < abs(state_of(one.checkpoint)[bias])


@pytest.mark.parametrize("kind", ["lr", "deepfm", "dcn_v2", "dlrm", "din"])
def test_a_feed_model_trains_in_mixed_precision(clicks, tmp_path, kind):
    features = {"categorical": ["user", "item"], "numeric": ["price"]}
    features["sequence"] = [{"name": "history", "target": "item", "max_length": 3}]
    sections = {"features": features, "model": {"kind": kind}}
    full, mixed = (
        run_inline(
            samples.spec_for(clicks, training={"precision": p, "batch_size": 500}, **sections), tmp_path
        )
        for p in ("float32", "mixed_float16")
    )
    assert mixed.metrics["train_loss"] == pytest.approx(full.metrics["train_loss"], rel=0.01)
    assert mixed.metrics["skipped_steps"] == 0


def test_a_stream_refuses_a_schedule_that_needs_an_end():
    with pytest.raises(SpecError, match="needs a last step"):
        TaskTraining(schedule="cosine").check_endless()
