"""DeepFM written plainly: one process, float64, a dict of rows, and each optimizer as its paper has it.

From Starloom it takes only what a model starts with: ids' keys, first weights and scaled numbers.
"""

import numpy as np
import pyarrow as pa
import tensorflow as tf

from starloom.feed.keys import keys_of, salt_of
from starloom.feed.network import build_model
from starloom.feed.optimizers import DENSE_FIRST_SQUARES, RowOptimizer
from starloom.feed.scaling import Scaler
from starloom.feed.table import Table


def pairwise_auc(scores, labels, weights):
    pairs = np.outer(weights * labels, weights * (1 - labels))
    ordered = (np.sign(np.subtract.outer(scores, scores)) + 1) / 2
    return (pairs * ordered).sum() / pairs.sum() if pairs.sum() else None


def apply_rule(name, weights, state, gradient, rate, step, first_squares):
    if name == "sgd":
        return weights - rate * gradient, {}
    if name == "adagrad":
        squares = state.get("squares", first_squares) + gradient**2
        return weights - rate * gradient / np.sqrt(squares), {"squares": squares}
    assert name == "adam"
    mean = 0.9 * state.get("mean", 0) + 0.1 * gradient
    square = 0.999 * state.get("square", 0) + 0.001 * gradient**2
    corrected = rate * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
    return weights - corrected * mean / (np.sqrt(square) + 1e-8), {"mean": mean, "square": square}


def train(spec, table):
    """For the features of `samples.FEATURES`, unshuffled. Gives rows by key and dense weights by path."""
    dim, training, first_rows = (
        spec.model.embedding_dim,
        spec.training,
        Table(spec.model.embedding_dim, RowOptimizer.of(spec)),
    )
    dense = {w.path: w.numpy().astype(float) for w in build_model(spec).weights}
    prices = table["price"].to_numpy().reshape(-1, 1).copy()
    numbers = Scaler.fit(prices).apply(prices, np.empty((len(table), 2), np.float32)).astype(float)
    rows, states, step = {}, {}, 0

    def keys(name, ids):
        return keys_of(pa.array([str(i) for i in ids if i is not None], pa.string()), salt_of(name)).tolist()

    samples = table.to_pylist()
    for start in [*range(0, len(table), training.batch_size)] * training.epochs:
        step, batch = step + 1, samples[start : start + training.batch_size]
        fields = [
            [
                keys("user", [s["user"]]),
                keys("item", [s["item"]]),
                keys("tags", s["tags"]),
                keys("item", s["history"][-4:]),
            ]
            for s in batch
        ]
        touched = sorted({key for sample in fields for field in sample for key in field})
        for key in set(touched) - set(rows):
            rows[key] = first_rows.vectors(first_rows.lookup(np.uint64([key]), np.ones(1), 1))[0].astype(
                float
            )
        averaging = np.zeros((len(batch), 4, len(touched)))
        for i, sample in enumerate(fields):
            for f, field in enumerate(sample):
                for key in field:
                    averaging[i, f, touched.index(key)] += 1 / len(field)

        vectors = tf.constant([rows[key] for key in touched], tf.float64)
        weights = {path: tf.constant(value) for path, value in dense.items()}
        with tf.GradientTape() as tape:
            tape.watch([vectors, weights])
            embedded = tf.einsum("bfk,kd->bfd", averaging, vectors)
            pairs = sum(tf.reduce_sum(embedded[:, a] * embedded[:, b], 1) for a in range(4) for b in range(a))
            hidden = tf.concat([tf.reshape(embedded, (-1, 4 * dim)), numbers[start : start + len(batch)]], 1)
            for i in range(len(spec.model.hidden)):
                hidden = tf.nn.relu(hidden @ weights[f"deep_{i}/kernel"] + weights[f"deep_{i}/bias"])
            last = tf.concat([hidden, tf.reduce_sum(embedded, 1)], 1)
            logits = (last @ weights["head_0/kernel"] + weights["head_0/bias"])[:, 0] + pairs
            losses = tf.math.softplus(logits) - logits * np.float64([s["click"] for s in batch])
            loss = tf.reduce_mean(losses * np.float64([s["weight"] for s in batch]))
            loss += spec.model.embedding_l2 / 2 * tf.reduce_sum(vectors**2)
        of_rows, of_dense = tape.gradient(loss, [vectors, weights])

        updates = [
            (rows, key, g, 0.01 / training.batch_size**2)
            for key, g in zip(touched, of_rows.numpy(), strict=True)
        ]
        updates += [(dense, path, g.numpy(), DENSE_FIRST_SQUARES) for path, g in of_dense.items()]
        for holder, name, gradient, squares in updates:
            holder[name], states[name] = apply_rule(
                training.optimizer,
                holder[name],
                states.get(name, {}),
                gradient,
                training.learning_rate,
                step,
                squares,
            )
    return rows, dense
