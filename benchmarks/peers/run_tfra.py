"""DeepFM on TensorFlow Recommenders Addons, fed from Parquet through tf.data."""

import numpy as np
import tensorflow as tf
import workload as w
from tensorflow_recommenders_addons import dynamic_embedding as de

keras = tf.keras
keras.utils.set_random_seed(0)

# One table for all columns and one deduplicated lookup a step: the fastest way to use TFRA.
embedding = de.keras.layers.Embedding(
    w.DIM,
    initializer=keras.initializers.RandomUniform(-0.01, 0.01),
    init_capacity=1 << 23,
    with_unique=True,
    name="ids",
)
deep = keras.Sequential([keras.layers.Dense(width, activation="relu") for width in w.HIDDEN])
deep.build((None, len(w.IDS) * w.DIM + len(w.NUMBERS)))
head = keras.layers.Dense(1)
head.build((None, w.HIDDEN[-1] + w.DIM))
dense_weights = deep.trainable_variables + head.trainable_variables

row_optimizer = de.DynamicEmbeddingOptimizer(tf.compat.v1.train.AdagradOptimizer(w.RATE, w.ROW_SQUARES))
dense_optimizer = keras.optimizers.legacy.Adagrad(w.RATE, w.DENSE_SQUARES, epsilon=0.0)


def logits_of(vectors, numbers):
    total = tf.reduce_sum(vectors, 1)
    pairs = 0.5 * tf.reduce_sum(tf.square(total) - tf.reduce_sum(tf.square(vectors), 1), 1)
    hidden = deep(tf.concat([tf.reshape(vectors, [-1, len(w.IDS) * w.DIM]), numbers], 1))
    return head(tf.concat([hidden, total], 1))[:, 0] + pairs


# Compiling the dense part apart from the lookup doubles TFRA's speed.
@tf.function(jit_compile=True)
def dense_step(vectors, numbers, labels):
    with tf.GradientTape() as tape:
        tape.watch(vectors)
        loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits_of(vectors, numbers)))
    return tape.gradient(loss, [vectors, dense_weights])


@tf.function
def step(ids, numbers, labels):
    with tf.GradientTape() as tape:
        vectors = embedding(ids)
    of_vectors, of_weights = dense_step(vectors, numbers, labels)
    rows = embedding.trainable_variables
    row_optimizer.apply_gradients(zip(tape.gradient(vectors, rows, of_vectors), rows, strict=True))
    dense_optimizer.apply_gradients(zip(of_weights, dense_weights, strict=True))


signature = (
    tf.TensorSpec([w.BATCH, len(w.IDS)], tf.int64),
    tf.TensorSpec([w.BATCH, len(w.NUMBERS)]),
    tf.TensorSpec([w.BATCH]),
)
batches = tf.data.Dataset.from_generator(lambda: w.in_batches(w.read("train")), output_signature=signature)
speed = w.time_training(step, batches.prefetch(64))

score = tf.function(lambda ids, numbers: logits_of(embedding(ids), numbers))
scored = [(score(ids, numbers), labels) for ids, numbers, labels in w.in_batches(w.read("validation"))]
w.report(speed, *map(np.concatenate, zip(*scored, strict=True)))
