"""Training Keras's batch norm with TensorFlow's fused kernel. Without XLA, its own is a dozen passes."""

import math
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from starloom.training.tensors import Tensor


def fuse(model: Any) -> None:
    for layer in model._flatten_layers():
        is_plain = type(layer) is keras.layers.BatchNormalization and not getattr(layer, "renorm", False)
        if is_plain and layer.axis == -1 and layer.center and layer.scale and not layer.synchronized:
            layer.call = partial(_call, layer)


def _call(layer: Any, inputs: Tensor, training: bool | None = None, mask: Any = None) -> Tensor:
    is_suited = mask is None and inputs.dtype == tf.float32 and inputs.shape.is_fully_defined()
    if not (training and layer.trainable and is_suited and len(inputs.shape) == 4):
        return type(layer).call(layer, inputs, training, mask)
    outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
        inputs, layer.gamma.value, layer.beta.value, epsilon=layer.epsilon
    )
    # The kernel gives the variance with Bessel's correction, and Keras keeps it without.
    variance *= 1 - 1 / math.prod(inputs.shape[:-1])
    for moving, seen in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(moving * layer.momentum + seen * (1 - layer.momentum))
    return outputs
