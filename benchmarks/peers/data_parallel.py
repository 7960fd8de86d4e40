"""One of two workers of stock Horovod, or of MultiWorkerMirroredStrategy. The first step is not timed."""

import json
import sys
import time

import keras
import numpy as np
import tensorflow as tf
from models import accuracy, prepare

given = json.loads(sys.argv[1])
rank, steps = given["rank"], given["rows"] // given["batch_size"]
is_horovod = given["peer"] == "horovod"
strategy = tf.distribute.get_strategy() if is_horovod else tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    task, model, (images, labels), test = prepare(given)
    optimizer = keras.optimizers.Adam(
        keras.optimizers.schedules.PolynomialDecay(given["learning_rate"], steps, 0)
    )
    optimizer.build(variables := model.trainable_variables)

if is_horovod:
    import horovod.tensorflow as hvd

    hvd.init()
    apply = tf.function(optimizer.apply, jit_compile=True)


@tf.function
def step(x, y):
    if is_horovod:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(task.loss(y, model(x, training=True)))
        tape = hvd.DistributedGradientTape(tape, compression=hvd.Compression.fp16)
        apply(tape.gradient(loss, [variable.value for variable in variables]))
        return loss

    def replica():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(task.loss(y, model(x, training=True))) / given["batch_size"]
        optimizer.apply(tape.gradient(loss, variables), variables)
        return loss

    return strategy.run(replica)


places = np.arange(len(labels)).reshape(steps, 2, -1)[:, rank]
ends = []
for own in places:
    float(step(images[own], labels[own]))
    ends.append(time.perf_counter())
print(json.dumps([given["batch_size"] * (steps - 1) / (ends[-1] - ends[0]), accuracy(model, *test)]))
