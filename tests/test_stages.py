"""A pass that is cut into stages, with and without recomputation, against one that is not."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from starloom.spec.supervised import TaskTraining
from starloom.supervised.stages import Stages, Traced
from starloom.training.descent import Descent, start_afresh


def residual(x):
    for _ in range(3):
        x = x + layers.Dropout(0.3)(layers.BatchNormalization()(layers.Dense(8, "gelu")(x)))
    return x


def attention(x):
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x))
    return layers.Conv1D(4, 3)(x)


def recurrent(x):
    return layers.Dense(4)(layers.GRU(5)(layers.Dense(3)(x)))


def tied(x):
    shared = layers.Dense(8, "tanh")
    return shared(layers.Dense(8, trainable=False)(layers.Dense(8)(shared(x))))


def stages_of(descent, x, *, xla, recompute):
    def trace(x):
        found = descent.differentiate(x, None, tf.constant([x.shape[0]] * 2, tf.float32), descent.place(1, 0))
        count = len(found.weights)
        spans = [slice(start, start + max(2, count // 4)) for start in range(0, count, max(2, count // 4))]
        results = [tf.concat([tf.reshape(g, [-1]) for g in found.gradients[s]], 0) for s in reversed(spans)]
        stretches = [found.weights[span] for span in spans] if recompute else None
        return Traced([tf.identity(found.loss), *results], found.loss, stretches)

    return trace, Stages(trace, [tf.TensorSpec.from_tensor(x)], xla=xla)


def descent_of(body, x, loss=tf.sin):
    start_afresh(0, "float32")
    model = keras.Model(given := keras.Input(x.shape[1:]), body(given))
    spec = tf.TensorSpec.from_tensor(x)
    return Descent(model, spec, keras.optimizers.SGD(), lambda y, _: tf.reduce_sum(loss(y)), TaskTraining())


@pytest.mark.parametrize("body", [residual, attention, recurrent, tied])
@pytest.mark.parametrize(("xla", "recompute"), [(False, True), (True, False)])
def test_stages_give_the_gradients_of_the_whole(body, xla, recompute):
    x = tf.random.stateless_normal((4, 6, 8), (1, 2))
    trace, stages = stages_of(descent_of(body, x), x, xla=xla, recompute=recompute)
    whole = tf.function(lambda x: trace(x).results, jit_compile=xla)(x)
    for found, expected in zip(stages.run([x]), whole, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5, rtol=1e-4)


def test_recomputing_holds_fewer_activations_between_stages():
    def deep(x):
        for _ in range(16):
            x = layers.Dense(8, "tanh")(x)
        return x

    def most_held(recompute):
        run = stages_of(descent, x, xla=True, recompute=recompute)[1].run([x])
        steps = [
            (r.numpy(), sum(t.shape == x.shape for t in run.gi_frame.f_locals["held"].values())) for r in run
        ]
        return np.hstack([result for result, _ in steps]), max(held for _, held in steps)

    descent = descent_of(deep, x := tf.random.stateless_normal((100, 8), (1, 2)))
    (gradients, kept), (again, few) = most_held(False), most_held(True)
    np.testing.assert_allclose(again, gradients, atol=1e-6)
    assert (kept >= 16, few <= 6) == (True, True)


class Drawing(layers.Layer):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def call(self, x):
        return x * self.draw(x.shape)

    def compute_output_shape(self, shape):
        return shape


def test_recomputing_does_not_draw_again():
    """The loss is linear in each kernel, so it equals that kernel times its gradient."""

    def body(x):
        for _ in range(4):
            x = Drawing(tf.random.normal)(layers.Dense(8, use_bias=False)(x))
        return x

    descent = descent_of(body, x := tf.ones((4, 8)), tf.identity)
    loss, *gradients = stages_of(descent, x, xla=False, recompute=True)[1].run([x])
    first = descent.trainable[0].numpy().ravel()
    assert first @ gradients[-1].numpy()[: len(first)] == pytest.approx(float(loss), abs=1e-5)


def test_an_unseeded_draw_differs_by_step_and_worker_and_repeats_on_resuming():
    descent = descent_of(lambda x: Drawing(keras.random.normal)(layers.Dense(2)(x)), x := tf.ones((4, 8)))
    losses = [
        float(descent.differentiate(x, None, tf.ones(2), descent.place(*at)).loss)
        for at in ((1, 0), (2, 0), (1, 1), (1, 0))
    ]
    assert (len(set(losses)), losses[0]) == (3, losses[3])
