"""Plain `model.fit`, on batches that tf.data gathers ahead. Its first epoch, which compiles, is not timed."""

import json
import sys
import time

import keras
import tensorflow as tf
from models import accuracy, prepare

given = json.loads(sys.argv[1])
task, model, samples, test = prepare(given)
images, labels = map(tf.constant, samples)
places = tf.data.Dataset.range(1).map(lambda _: tf.random.shuffle(tf.range(len(labels))))
places = places.flat_map(
    lambda p: tf.data.Dataset.from_tensor_slices(tf.reshape(p, [-1, given["batch_size"]]))
)
batches = places.map(lambda p: (tf.gather(images, p), tf.gather(labels, p))).prefetch(tf.data.AUTOTUNE)
steps, ends = len(labels) // given["batch_size"], []
model.compile("adam", task.loss, jit_compile=given["xla"], steps_per_execution=given["steps_per_execution"])
clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
model.fit(batches.repeat(), epochs=given["epochs"], steps_per_epoch=steps, callbacks=[clock], verbose=0)
print(json.dumps([len(labels) * (len(ends) - 1) / (ends[-1] - ends[0]), accuracy(model, *test)]))
