"""Small supervised tasks, whose options bring in what a test is about."""

import os
import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from starloom.supervised import Samples, Task

ROWS = 203


def points(rows=ROWS, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 6)).astype(np.float32)
    return x, (x[:, 0] * x[:, 1] > 0).astype(np.int64) + (x[:, 2] > 1)


def spec_for(folder, options=None, workers=1, data=None, **sections):
    np.savez(folder / "train.npz", *points())
    np.savez(folder / "test.npz", *points(51, seed=1))
    places = {"train": str(folder / "train.npz"), "validation": str(folder / "test.npz")}
    return {
        "name": "points",
        "task": "tasks:Points",
        "options": options or {},
        "data": places | (data or {}),
        **sections,
        "training": {"batch_size": 50, "epochs": 2, "optimizer": "sgd", "learning_rate": 0.1}
        | sections.get("training", {}),
        "resources": {"workers": workers} | sections.get("resources", {}),
    }


def code():
    with open(__file__) as source:
        return {"tasks.py": source.read()}


class Points(Task):
    def __init__(self, widths=(16,), noisy=False, source="arrays", fault=None, pause=0, convolves=False):
        self.convolves = convolves
        self.widths, self.noisy, self.source, self.fault, self.pause = widths, noisy, source, fault, pause
        self.is_faulty = os.environ.get("RANK") == "1"

    def model(self):
        stack = [keras.Input((6,))]
        if self.convolves:
            stack += [
                layers.Reshape((2, 3, 1)),
                layers.Conv2D(3, 2),
                layers.BatchNormalization(momentum=0.9),
                layers.Flatten(),
            ]
        for width in self.widths:
            stack.append(layers.Dense(width, "tanh", kernel_regularizer=keras.regularizers.L2(1e-3)))
            stack += [layers.BatchNormalization(), layers.Dropout(0.2)] if self.noisy else []
        drifting = (lambda w: w * 1.01) if self.fault == "drift" and self.is_faulty else None
        return keras.Sequential([*stack, layers.Dense(3, kernel_constraint=drifting, name="last")])

    def data(self, files, training):
        if self.source == "table":
            return Samples(files.table("x", "y"), self.from_table)
        arrays = tuple(np.load(files.paths[0]).values())
        return arrays if self.source == "arrays" else Samples(arrays, self.decode)

    def from_table(self, batch, random):
        return np.stack(batch["x"].to_numpy(zero_copy_only=False)), batch["y"].to_numpy()

    def decode(self, rows, random):
        x, y = rows
        if self.is_faulty and len(x) > 2 and self.fault == "raise":
            raise KeyError("no such picture")
        time.sleep(600 if self.is_faulty and len(x) > 2 and self.fault == "stall" else self.pause)
        x = x + random.normal(0, 0.1, x.shape) if self.noisy else x
        return tf.identity(x).numpy() if self.source == "tensorflow" else x, y

    def loss(self, labels, outputs):
        losses = keras.losses.sparse_categorical_crossentropy(labels, outputs, from_logits=True)
        return tf.reduce_mean(losses) if self.fault == "mean" else losses

    def metrics(self):
        return [keras.metrics.SparseCategoricalAccuracy("accuracy")]
