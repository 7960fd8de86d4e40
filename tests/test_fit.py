"""`model.fit` on several workers, against plain Keras in one process."""

import json

import keras
import numpy as np

from starloom.storage.checkpoints import find_manifest
from starloom.storage.folder import FolderStore
from starloom.training.descent import start_afresh
from tests.support import tasks
from tests.support.engine import launch, run_workers
from tests.support.tasks import Points, points

SCRIPT = """
import json, os, signal, sys
import keras, tasks
from starloom import job
from starloom.supervised.fit import Distributed, distributed

given = json.loads(sys.argv[1])
keras.utils.set_random_seed(job.rank)
model, (x, y) = tasks.Points(noisy=given.get("noisy")).model(), tasks.points(given["rows"])
model.compile(distributed(keras.optimizers.SGD(0.1, 0.9)), tasks.Points().loss)

def end_epoch(epoch, logs):
    if epoch == 1 and given.get("preempt") and not job.restored():
        os.kill(os.getppid(), signal.SIGTERM)
        while not job.is_preempted():
            pass

epochs, own = 2 + job.rank * given.get("more", 0), slice(job.rank, None, job.size)
callbacks = [Distributed(), keras.callbacks.LambdaCallback(on_epoch_end=end_epoch)]
if given.get("noisy"):  # no epoch counts as better than the first
    epochs, callbacks = 9, [*callbacks, keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9)]
    callbacks.append(keras.callbacks.EarlyStopping("loss", min_delta=9, patience=3, mode="min"))
model.fit(x[own], y[own], 60 // job.size, epochs, 0, callbacks, shuffle=False)
job.finish(model.get_weights())
"""


def fit(run, folder, workers, resume=(), **given):
    source = {
        "name": "fit",
        "command": ["python", "fit.py", json.dumps(given)],
        "resources": {"workers": workers},
    }
    return run(source, folder, code=tasks.code() | {"fit.py": SCRIPT}, resume=list(resume))


def test_three_workers_match_plain_keras_though_their_seeds_and_epochs_differ(tmp_path):
    """The last batch has one row, so two of them have a step less."""
    result = fit(run_workers, tmp_path, 3, rows=121)
    start_afresh(0, "float32")
    model = Points().model()
    model.compile(keras.optimizers.SGD(0.1, 0.9), Points().loss)
    model.fit(*points(121), 60, 2, 0, shuffle=False)
    for found, expected in zip(result.value, model.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert (result.metrics.keys(), result.shares["communication"] > 0) == ({"loss"}, True)


def test_fit_and_its_callbacks_end_with_the_same_bits_through_a_preemption(tmp_path):
    given = {"rows": 120, "noisy": True}
    assert fit(launch, tmp_path, 2, preempt=True, **given).failure.cause == "stopped"
    [manifest] = tmp_path.rglob("manifest.json")
    resumed = fit(run_workers, tmp_path, 2, [find_manifest(FolderStore(0), str(manifest))[0]], **given)
    assert resumed.value == fit(run_workers, tmp_path, 2, **given).value


def test_workers_that_call_fit_differently_are_told_so(tmp_path):
    failure = fit(launch, tmp_path, 2, rows=120, more=1).failure
    assert "Worker 1 is training while worker 0 is ending fit" in failure.message
