"""The jobs of a supervised model: training, evaluating and exporting it."""

import tempfile
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

from starloom.spec import locations
from starloom.spec.supervised import SupervisedSpec
from starloom.spec.work import Result, TrainSupervised
from starloom.storage.store import Store
from starloom.supervised.batches import Batches
from starloom.supervised.files import Files
from starloom.supervised.learner import TaskLearner, load_network
from starloom.supervised.task import Task, task_of
from starloom.training.descent import start_afresh
from starloom.worker.site import Site


def train(site: Site, work: TrainSupervised) -> Result:
    spec, task = work.spec, task_of(work.spec)
    with (
        _batches(site, spec, task, work.samples, training=True) as samples,
        _batches(site, spec, task, work.validation, training=False)
        if work.validation
        else nullcontext() as validation,
    ):
        site.reporter.say(f"Training {spec.name} on {samples.rows:,} rows with {site.team.describe()}.")
        return site.train(TaskLearner(task, spec, samples, validation, site.team, site.reporter), spec)


def evaluate(site: Site, spec: SupervisedSpec, snapshot: str) -> Result:
    task = task_of(spec)
    with _batches(site, spec, task, snapshot, training=False) as samples:
        with site.reporter.timing("loading"):
            network = load_network(task, spec, site.base())
        return Result(samples=samples.rows, metrics=network.evaluate(samples, site.team, site.reporter))


def export(site: Site, spec: SupervisedSpec, store: Store, folder: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        load_network(task_of(spec), spec, site.base()).model.save(path := Path(scratch, "model.keras"))
        with path.open("rb") as content:
            store.write(locations.join(folder, path.name), content)


def _batches(
    site: Site, spec: SupervisedSpec, task: Task, snapshot: str, *, training: bool
) -> closing[Batches]:
    files = Files(partial(site.mount, snapshot, snapshot), partial(site.source, snapshot))
    site.reporter.begin("reading")
    # So that a task which splits or makes up rows at random does so alike on every worker and attempt.
    start_afresh(spec.training.seed, spec.training.precision)
    with site.reporter.timing("input"):
        return closing(Batches(task.data(files, training), spec, site.team, training=training))
