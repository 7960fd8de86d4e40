"""The models that every side of the supervised benchmarks trains."""

from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
from keras import layers

from workloads.fashion import Fashion

#: The widths of their dense layers. "wide" has 11.6 million weights.
DENSE = {"small": [256, 128], "wide": [4096, 2048], "deep": [256] * 64}


class Chosen(Fashion):
    def __init__(self, model, rows):
        self._name, self._rows = model, rows

    def model(self):
        if self._name == "conv":
            return super().model()
        first = [keras.Input((28, 28, 1), dtype="uint8"), layers.Rescaling(1 / 255), layers.Flatten()]
        return keras.Sequential(
            [*first, *(layers.Dense(n, "relu") for n in DENSE[self._name]), layers.Dense(10)]
        )

    def data(self, files, training):
        images, labels = super().data(files, training)
        chosen = np.arange(self._rows if training else len(labels)) % len(labels)
        return images[chosen], labels[chosen]


def prepare(given):
    """For a peer: the task, its model, and its training and test samples."""
    keras.utils.set_random_seed(given["seed"])
    task, folder = Chosen(given["model"], given["rows"]), Path(given["folder"])
    train, test = (SimpleNamespace(paths=sorted(folder.glob(f"{name}-*"))) for name in ("train", "t10k"))
    return task, task.model(), task.data(train, True), task.data(test, False)


def accuracy(model, images, labels):
    return float(np.mean(np.argmax(model(images), 1) == labels))
