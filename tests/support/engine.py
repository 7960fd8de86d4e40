"""Running jobs without a server, and reading what they stored."""

import queue
import tempfile
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa

from starloom.cluster.backend import Handle
from starloom.cluster.local import LocalBackend
from starloom.feed.selection import Selection
from starloom.home import home
from starloom.spec.access import Access, Credentials
from starloom.spec.command import CommandSpec
from starloom.spec.data import Format
from starloom.spec.loading import load_any, load_spec
from starloom.spec.work import Assignment, Run, training_of
from starloom.storage.checkpoints import Checkpoint, find_manifest
from starloom.storage.folder import FolderStore
from starloom.storage.formats.base import Reading
from starloom.storage.inputs import InputFiles
from starloom.storage.pinning import pin
from starloom.storage.stores import Stores
from starloom.training.communicator import Communicator
from starloom.training.order import Order
from starloom.training.reader import Reader
from starloom.training.reporter import Reporter
from starloom.training.source import Source
from starloom.worker.jobs import run_job
from tests.support.processes import eventually
from tests.support.samples import spec_for

STORES = Stores(Access())


def silent():
    return Reporter(0, lambda _: None)


def open_source(location, columns, /, team=None, keeps_empty_rows=False, **options):
    reading = Reading(Format(**options), columns.names, keeps_empty_rows)
    return Source(
        pin([str(location)], STORES.at), InputFiles(Credentials), reading, team or Communicator(), silent()
    )


def decode(location, features, model=None, **data):
    """Every row that training would see, in order, as lists by the decoder's names."""
    selection = Selection(
        load_spec(spec_for("x", features=features, data=data, model=model or {})).spec, True, False
    )
    source = selection.apply(
        open_source(location, selection.all_columns, **selection.spec.data.format.model_dump())
    ).kept
    rows = Reader(source, Order(source.sizes, 1, 1000, None), selection.decoder).read(0, source.rows)
    return {
        name: array.to_pylist()
        if isinstance(array, pa.Array)
        else np.where(array == array, array, None).tolist()
        for name, array in rows.items()
    }


def assign(source, scratch, work=None, samples=None, **fields):
    """An assignment to train by a spec or, given `work`, to do that on `samples`."""
    spec = load_any(source).spec
    if isinstance(spec, CommandSpec):
        places, work = spec.inputs, work or Run(spec=spec, inputs={name: name for name in spec.inputs})
    else:
        places = {"samples": samples or spec.data.train, "validation": spec.data.validation}
        work = work or training_of(spec, "samples", "validation" if spec.data.validation else None)
    snapshots = {name: pin(locations, STORES.at) for name, locations in places.items() if locations}
    folder = tempfile.mkdtemp(dir=scratch)
    return Assignment(
        job=1,
        attempt=1,
        work=work,
        spec=spec,
        resources=spec.resources,
        snapshots=snapshots,
        folder=folder,
        **fields,
    )


def run_inline(*arguments, **fields):
    """With one worker in this process, which is quick once TensorFlow is imported."""
    assignment = assign(*arguments, **fields)
    return run_job(assignment, Credentials, Communicator(), silent(), Path(assignment.folder, "scratch"))


def local_attempt(name):
    return Handle(name, "default", layout=None, channel=None)


@cache
def _warm_backend():
    return LocalBackend(home() / "launched", slots=1)


def launch(source, scratch, *arguments, **fields):
    """With real worker processes. Gives the outcome."""
    assignment = assign(source, scratch, *arguments, **fields)
    backend, attempt = _warm_backend(), local_attempt(uuid.uuid4().hex)
    backend.start(attempt, assignment, Credentials())
    return eventually(lambda: backend.observe(attempt, {}).outcome, 600)


def run_workers(*arguments, **fields):
    outcome = launch(*arguments, **fields)
    assert outcome.failure is None, outcome.failure
    return outcome.result


def state_of(checkpoint):
    """Every array of a checkpoint, however its rows were shared out."""
    ref = find_manifest(FolderStore(0), checkpoint)[0] if isinstance(checkpoint, str) else checkpoint
    opened, pieces = Checkpoint(STORES, ref), defaultdict(list)
    if ref.beneath:
        return _merged(opened.layers)
    for group in {part.group for part in opened.manifest.parts}:
        for arrays in opened.arrays(group):
            for name, array in arrays.items():
                pieces[f"{group}/{name}"].append(np.atleast_1d(array))
    return {name: np.concatenate(arrays) for name, arrays in pieces.items()}


def _merged(layers):
    """Applies deltas as docs/checkpoints.md says, without the product's tables."""
    states = [state_of(layer.ref.model_copy(update={"beneath": []})) for layer in layers]
    merged = dict(states[-1])
    for group in {name.split("/")[0] for state in states for name in state if name.endswith("/keys")}:
        kind, dim = group.split("-")
        prefixes = (f"{group}/", f"state-{dim}/") if kind == "table" else f"{group}/"
        names = {name for state in states for name in state if name.startswith(prefixes)}
        joined = {name: np.concatenate([s[name] for s in reversed(states) if name in s]) for name in names}
        keys, newest = np.unique(joined[f"{group}/keys"], return_index=True)
        recency = joined[f"{group}/steps"][newest] << np.uint64(32) | keys & np.uint64(2**32 - 1)
        kept = newest[recency >= layers[-1].floor(f"table-{dim}")]
        merged |= {name: array[kept] for name, array in joined.items()}
    return {name: array for name, array in merged.items() if len(array) or not name.startswith("candidates")}


def assert_same_state(first, second, tolerance=0.0):
    first, second = state_of(first), state_of(second)
    assert first.keys() == second.keys()
    for name, array in first.items():
        if tolerance and array.dtype.kind == "f":
            np.testing.assert_allclose(second[name], array, rtol=tolerance, atol=tolerance, err_msg=name)
        else:
            assert second[name].tobytes() == array.tobytes(), name


class _Queues:
    def __init__(self, rank, queues):
        self.rank, self.queues = rank, queues

    def alltoall(self, messages):
        for peer, runs in enumerate(messages):
            self.queues[self.rank, peer].put(np.concatenate([np.empty(0, np.uint8), *runs]))
        return [self.queues[peer, self.rank].get(timeout=60) for peer in range(len(messages))]


def on_threads(workers, function):
    """Call `function(team)` as each of several workers, which are threads."""
    queues = {(a, b): queue.Queue() for a in range(workers) for b in range(workers)}
    teams = [Communicator(rank, workers, _Queues(rank, queues)) for rank in range(workers)]
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(function, teams))
