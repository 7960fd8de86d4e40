"""A small convolutional network for Fashion-MNIST, as a task."""

from typing import Any

import keras
from keras import layers

from starloom.supervised import Files, Task
from workloads.idx import read_fashion


class Fashion(Task):
    def model(self) -> Any:
        def normalised(layer: Any) -> list[Any]:
            return [layer, layers.BatchNormalization(momentum=0.9), layers.ReLU()]

        return keras.Sequential(
            [
                keras.Input((28, 28, 1), dtype="uint8"),
                layers.Rescaling(1 / 255),
                *normalised(layers.Conv2D(16, 4, strides=2, padding="same", use_bias=False)),
                *normalised(layers.Conv2D(32, 4, strides=2, padding="same", use_bias=False)),
                layers.Flatten(),
                layers.Dropout(0.25),
                *normalised(layers.Dense(128, use_bias=False)),
                layers.Dropout(0.25),
                layers.Dense(10),
            ]
        )

    def data(self, files: Files, training: bool) -> Any:
        return read_fashion(*files.paths)

    def loss(self, labels: Any, outputs: Any) -> Any:
        return keras.losses.sparse_categorical_crossentropy(labels, outputs, from_logits=True)

    def metrics(self) -> list[Any]:
        return [keras.metrics.SparseCategoricalAccuracy("accuracy")]
