"""An ordinary Keras script, on several workers."""

import sys

import keras

from starloom import job
from starloom.supervised.fit import Distributed, distributed
from workloads.fashion import Fashion
from workloads.idx import read_fashion

epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 1
folder, own = job.mounted("fashion"), slice(job.rank, None, job.size)
images, labels = read_fashion(*sorted(folder.glob("train-*")))
test_images, test_labels = read_fashion(*sorted(folder.glob("t10k-*")))

model = Fashion().model()
model.compile(
    distributed(keras.optimizers.Adam(0.003)),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
model.fit(
    images[own],
    labels[own],
    batch_size=256 // job.size,
    epochs=epochs,
    validation_data=(test_images[own], test_labels[own]),
    callbacks=[Distributed()],
    verbose=0,
)
if job.rank == 0:
    with job.saving() as saved:
        model.save(saved / "model.keras")
