"""A task's model with its loss, and how it is measured on samples."""

from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from starloom.errors import SpecError
from starloom.spec.gate import Metrics
from starloom.spec.supervised import SupervisedSpec
from starloom.supervised import batch_norm
from starloom.supervised.batches import Batches
from starloom.supervised.task import Task
from starloom.training.communicator import Communicator
from starloom.training.descent import start_afresh
from starloom.training.reporter import Reporter
from starloom.training.tensors import Tensor

#: On a processor, XLA runs these several times more slowly than TensorFlow's own kernels.
_SLOW_UNDER_XLA = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput")


class Network:
    def __init__(self, task: Task, spec: SupervisedSpec, inputs: Any) -> None:
        """`inputs` are those of a few rows."""
        start_afresh(spec.training.seed, spec.training.precision)
        self._task, self.model = task, task.model()
        if not hasattr(self.model, "trainable_variables"):
            raise SpecError(f"task: model() must give a Keras model, and gave {type(self.model).__name__}.")
        tensors = tf.nest.map_structure(tf.constant, inputs)
        self.model(tensors, training=False)
        self.signature = tf.nest.map_structure(tf.TensorSpec.from_tensor, tensors)
        self.uses_xla = self._suits_xla() if spec.training.xla is None else spec.training.xla
        if not self.uses_xla:
            batch_norm.fuse(self.model)
        self._metrics = list(task.metrics())
        self._forward = tf.function(
            partial(self.model, training=False), jit_compile=self.uses_xla, reduce_retracing=True
        )
        self._measure = tf.function(self._add_rows, reduce_retracing=True)

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """Summed over the rows, each times its weight. A row that has several losses gets their mean."""
        labels, weights = targets
        losses = tf.cast(self._task.loss(labels, _widened(outputs)), tf.float32)
        if not losses.shape[:1].is_compatible_with(weights.shape):
            raise SpecError(
                f"task: loss() must give each row's loss, and gave the shape {losses.shape}. Use a function "
                "of keras.losses, or a loss class with reduction=None."
            )
        return tf.reduce_sum(tf.reduce_mean(losses, list(range(1, len(losses.shape)))) * weights)

    def evaluate(self, batches: Batches, team: Communicator, reporter: Reporter) -> Metrics:
        """Keras's metrics hold sums, so adding up each worker's gives those of all the rows."""
        metrics, total, done = self._metrics, 0.0, 0
        reporter.begin("evaluating", batches.rows)
        # Some make their variables only when they are used, and a worker may get no rows.
        self._measure(*tf.nest.map_structure(tf.constant, batches.example))
        for metric in metrics:
            metric.reset_state()
        for batch in reporter.waiting("input", batches.epoch(0)):
            for part in batch.parts:
                total += float(self._measure(*tf.nest.pack_sequence_as(batches.example, part)))
            reporter.advance(done := done + batch.rows)
        variables = [variable for metric in metrics for variable in metric.variables]
        own = [np.array([total]), *(np.array(variable.numpy(), float).reshape(-1) for variable in variables)]
        [total], *sums = team.exchange([()] * team.size, own)[1]
        for variable, value in zip(variables, sums, strict=True):
            variable.assign(value.reshape(variable.shape))
        found: dict[str, Any] = {}
        for metric in metrics:
            found |= result if isinstance(result := metric.result(), dict) else {metric.name: result}
        means = {
            name: float(np.mean(value)) for name, value in (found | {"loss": total / batches.rows}).items()
        }
        return {name: value if np.isfinite(value) else None for name, value in means.items()}

    def _add_rows(self, inputs: Any, labels: Any, weights: Tensor) -> Tensor:
        outputs = self._forward(inputs)
        for metric in self._metrics:
            metric.update_state(labels, _widened(outputs), weights)
        return self.loss(outputs, (labels, weights))

    def _suits_xla(self) -> bool:
        if any(spec.dtype == tf.string for spec in tf.nest.flatten(self.signature)):
            return False
        graph = tf.function(self.model).get_concrete_function(self.signature).graph
        is_slow = any(op.type in _SLOW_UNDER_XLA for op in graph.get_operations())
        return bool(tf.config.list_logical_devices("GPU")) or not is_slow


def _widened(outputs: Any) -> Any:
    """Losses and metrics are worked out in float32 under any precision."""
    return tf.nest.map_structure(lambda t: tf.cast(t, tf.float32) if t.dtype.is_floating else t, outputs)
