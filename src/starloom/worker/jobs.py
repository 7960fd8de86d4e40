"""What a worker does for each kind of job. TensorFlow is imported only by those that need it."""

import io
from collections.abc import Callable
from pathlib import Path

from starloom.errors import DataError
from starloom.feed.compaction import compact
from starloom.feed.decoding import Decoder
from starloom.feed.selection import Selection
from starloom.feed.staging import converted, write_staged
from starloom.spec import locations
from starloom.spec.access import Credentials
from starloom.spec.command import CommandSpec
from starloom.spec.manifest import manifest_path
from starloom.spec.snapshot import Snapshot
from starloom.spec.supervised import SupervisedSpec
from starloom.spec.work import (
    Assignment,
    Compact,
    Evaluate,
    Export,
    Predict,
    PredictStream,
    Result,
    Stage,
    Train,
    TrainStream,
    TrainSupervised,
)
from starloom.storage import folders
from starloom.storage.formats.base import Columns
from starloom.storage.store import MARKER
from starloom.training.communicator import Communicator
from starloom.training.reporter import Reporter
from starloom.worker import streams
from starloom.worker.site import Site, long_import


def run_job(
    assignment: Assignment,
    latest: Callable[[], Credentials],
    team: Communicator,
    reporter: Reporter,
    scratch: Path,
) -> Result:
    """`latest` gives the attempt's credentials, whose links the server renews."""
    site = Site(assignment, latest, team, reporter, scratch)
    match work := assignment.work:
        case Train():
            with long_import():
                from starloom.worker.training import train
            result = train(site, work)
        case TrainSupervised():
            with long_import():
                from starloom.worker import supervised
            result = supervised.train(site, work)
        case TrainStream():
            streams.train(site, work)
        case PredictStream():
            streams.predict(site, work)
        case Evaluate():
            result = _evaluate(site, work)
        case Predict():
            result = _predict(site, work)
        case Export():
            result = _export(site, work)
        case Stage():
            result = _stage(site, work)
        case Compact():
            result = _compact(site)
    return with_times(result, reporter)


def with_times(result: Result, reporter: Reporter) -> Result:
    seconds, shares = (
        {activity: round(spent, 3) for activity, spent in reporter.seconds.items()},
        reporter.shares(),
    )
    reporter.say(f"Its time went to {', '.join(f'{name} {share:.0%}' for name, share in shares.items())}.")
    return result.model_copy(update={"seconds": seconds, "shares": shares})


def _evaluate(site: Site, work: Evaluate) -> Result:
    if isinstance(site.any_spec, SupervisedSpec):
        with long_import():
            from starloom.worker import supervised
        return supervised.evaluate(site, site.any_spec, work.samples)
    with long_import():
        from starloom.feed.scorer import Scorer
    samples, _, dropped = site.select(work.samples, for_training=False)
    site.reporter.say(f"Evaluating {work.model} on {samples.rows:,} rows.")
    scorer = Scorer.load(site.spec, site.base(), site.team, site.reporter)
    return Result(samples=samples.rows, metrics=scorer.evaluate(samples), dropped=dropped)


def _predict(site: Site, work: Predict) -> Result:
    with long_import():
        from starloom.feed.prediction import predict
        from starloom.feed.scorer import Scorer
    columns = Decoder(site.spec, "predict").columns | Columns(work.keep)
    samples = site.source(work.samples, columns, keeps_empty_rows=True)
    scorer = Scorer.load(site.spec, site.base(), site.team, site.reporter)
    predict(scorer, samples, work.keep, site.user_stores.at(work.output), work.output)
    return Result(samples=samples.rows, output=work.output)


def _export(site: Site, work: Export) -> Result:
    folder, reporter = locations.join(work.destination, *work.model.split("@")), site.reporter
    if site.team.rank == 0:
        checkpoint, store = site.base(), site.user_stores.at(folder)
        reporter.begin("exporting")
        if isinstance(site.any_spec, CommandSpec):
            folders.unpack(checkpoint, store, folder, reporter.pulse)
        elif work.layout == "portable" and isinstance(site.any_spec, SupervisedSpec):
            with long_import():
                from starloom.worker import supervised
            supervised.export(site, site.any_spec, store, folder)
        elif work.layout == "portable":
            with long_import():
                from starloom.serving.portable import export
            export(work.model, site.spec, checkpoint, store, folder, reporter.pulse)
        elif checkpoint.ref.beneath:
            compact(site.spec, checkpoint, store, locations.join(folder, "manifest.json"), reporter.pulse)
        else:
            for _ in checkpoint.copy(store, folder):
                reporter.pulse()
    return Result(output=folder)


def _compact(site: Site) -> Result:
    url = locations.join(site.assignment.folder, manifest_path(site.assignment.attempt, 1))
    site.reporter.begin("compacting")
    return Result(
        checkpoint=compact(site.spec, site.base(), site.own_stores.at(url), url, site.reporter.pulse)
    )


def _stage(site: Site, work: Stage) -> Result:
    assignment, team = site.assignment, site.team
    selection = Selection(site.spec, for_training=True, with_user=bool(site.spec.data.split))
    # A folder for each attempt, so that no two ever write one file.
    folder = locations.join(work.destination, f"{assignment.folder.rpartition('/')[2]}-{assignment.attempt}")
    store = site.user_stores.at(folder)
    if work.samples is None:
        copy = streams.Copy(site, work, selection)
        files = write_staged(copy.batches(), store, folder, team)
        result = copy.result()
    else:
        found = site.source(work.samples, selection.all_columns)
        good = selection.without_bad_rows(found)
        if not good.rows:
            raise DataError(f"All {found.rows:,} rows are bad.")
        files = write_staged(converted(good, selection, team, site.reporter), store, folder, team)
        result = Result(
            samples=good.rows,
            dropped={"max_bad_rows": found.rows - good.rows} if good.rows < found.rows else {},
        )
    if team.rank == 0:
        store.write(locations.join(folder, MARKER), io.BytesIO())
    return result.model_copy(update={"output": folder, "snapshot": Snapshot(files=files)})
