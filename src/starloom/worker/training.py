"""A training job on files. As a step of a lineage, it first checks its partition and scores it."""

from functools import partial

from starloom.errors import BrokenError
from starloom.feed import checks
from starloom.feed.learner import FeedLearner
from starloom.feed.network import own_code
from starloom.feed.scorer import Scorer
from starloom.spec.gate import PARENT, SERVED, Metrics
from starloom.spec.lineage import Interval, Profile
from starloom.spec.work import Result, Train
from starloom.storage.checkpoints import Checkpoint
from starloom.training.source import Source
from starloom.worker.site import Site


def train(site: Site, work: Train) -> Result:
    spec, reporter = site.spec, site.reporter
    samples, validation, dropped = site.select(work.samples, for_training=True)
    if work.validation:
        validation, _, more = site.select(work.validation, for_training=False)
        dropped |= {f"validation/{key}": rows for key, rows in more.items()}
    learner = FeedLearner(spec, samples, validation, site.team, reporter, site.parent_spec)
    profile = None
    if work.interval:
        # Neither split nor downsampled, so that the figures are those of the real traffic.
        whole = site.select(work.samples, for_training=False).kept
        profile = _check(site, work.interval, whole)
        learner.preview = partial(_preview, site, whole, validation)
    reporter.say(f"Training {spec.name} on {samples.rows:,} rows with {site.team.describe()}.")
    return site.train(learner, spec).model_copy(update={"dropped": dropped, "profile": profile})


def _check(site: Site, interval: Interval, partition: Source) -> Profile:
    with site.reporter.timing("scanning"):
        profile = checks.profile_of(site.spec, partition, interval.hours)
    if found := list(checks.objections(site.spec.checks, profile, site.assignment.recent)):
        raise BrokenError(f"The partition from {interval} is unlike recent ones: {'; '.join(found)}.")
    return profile


def _preview(site: Site, partition: Source, held_out: Source | None, parent: Scorer | None) -> Metrics:
    found = {}
    with site.reporter.timing("previewing"):
        if parent:
            found[PARENT] = parent.evaluate(partition)
        if (served := site.assignment.served) and held_out:
            rival = parent
            if not rival or served.checkpoint != site.assignment.base or served.spec != site.spec:
                # The rows, their labels and their weights must be the child's.
                data = site.spec.data.model_copy(
                    update={
                        "derived": served.spec.data.derived | site.spec.data.derived,
                        "keep_negatives": served.spec.data.keep_negatives,
                    }
                )
                with own_code(served.code):
                    checkpoint = Checkpoint(site.own_stores, served.checkpoint)
                    rival = Scorer.load(
                        served.spec.model_copy(update={"data": data}), checkpoint, site.team, site.reporter
                    )
            found[SERVED] = rival.evaluate(held_out)
    return {prefix + name: value for prefix, metrics in found.items() for name, value in metrics.items()}
