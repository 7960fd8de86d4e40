"""Scalars from a job's call to a chart, and what else the pages work out for themselves."""

import math
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from starloom import job as job_api
from starloom.errors import UnavailableError
from starloom.plugins.charts import BOTTOM, TOP, charts_of
from starloom.server import scalars
from starloom.spec.events import MAX_POINTS, Events, Point, ScalarView
from starloom.spec.spreadsheets import as_cell
from starloom.storage.folder import FolderStore
from starloom.training.journal import Journal
from tests.support.processes import await_checkpoints, launcher_of, starloom_json
from tests.support.samples import clicks, spec_for, write_parts, write_spec
from tests.support.world import World
from tests.test_commands import write


@settings(max_examples=15)
@given(st.lists(st.integers(1, 1500), min_size=1, max_size=12), st.integers(0, 99))
def test_a_summary_keeps_every_spike_and_the_mean_however_the_points_arrive(tmp_path_factory, sizes, seed):
    world, values = (
        World(tmp_path_factory.mktemp("world")),
        np.random.default_rng(seed).standard_cauchy(sum(sizes)),
    )
    job, points = world.submit("a"), [Point(step, 0.0, value) for step, value in enumerate(values.tolist())]
    with world.catalog.transaction() as session:
        for stop, size in zip(np.cumsum(sizes), sizes, strict=True):
            scalars.append(session, job, 1, {"x": points[stop - size : stop]})
        view = scalars.view(session, scalars.of(session, job)["x"])
    runs = np.split(values, np.array(view.steps[:-1], int) + 1)
    assert (view.count, view.steps[-1], view.latest) == (len(values), len(values) - 1, values[-1])
    assert min(len(values), 150) <= len(runs) <= 620
    assert (view.lows, view.highs) == ([run.min() for run in runs], [run.max() for run in runs])
    assert view.means == pytest.approx([run.mean() for run in runs])


@given(
    st.lists(
        st.tuples(st.integers(0, 2**53), st.none() | st.floats(allow_nan=False, allow_infinity=False)),
        min_size=1,
    )
)
def test_any_values_are_drawn_inside_the_plot_with_a_few_ticks(points):
    steps, values = zip(*points, strict=True)
    runs = dict.fromkeys(("means", "lows", "highs"), values)
    [chart] = charts_of(
        [ScalarView(name="train/x", count=999, latest=0, attempts=[1] * len(steps), steps=steps, **runs)]
    )
    heights = [float(y) for y in re.findall(r",([^ MZ]+)", chart.lines[0].means)]
    assert len(heights) == sum(value is not None for value in values)
    assert all(TOP <= y <= BOTTOM for y in heights)
    assert 1 <= len(chart.y.ticks()) <= 8
    assert len(chart.x.ticks(1)) <= 8


def test_text_that_a_spreadsheet_would_run_stays_text_and_numbers_stay_numbers():
    cells = ["=1+1", " +1", "-x", "@a", "\tb", "\uff1d1", "a=1", -1.5, None]
    assert list(map(as_cell, cells)) == [*(f"'{cell}" for cell in cells[:6]), *cells[6:]]


def test_a_journal_rides_out_its_store_and_thins_a_flood(tmp_path):
    failed = threading.Event()

    def store_at(_):
        if not failed.is_set():
            failed.set()
            raise UnavailableError("away")
        return FolderStore(0)

    journal = Journal(store_at, str(tmp_path), 1)
    journal.note(0, {"x": math.inf})
    assert failed.wait(30)
    for step in range(1, 50_001):
        journal.note(step, {"x": step})
    journal.close(60)
    first, *later = (
        Events.model_validate_json(p.read_bytes()).scalars["x"] for p in sorted(tmp_path.glob("events/*"))
    )
    assert ([point.value for point in first], later[-1][-1].step) == ([None], 50_000)
    assert all(len(points) <= MAX_POINTS for points in later)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: job_api.report(-1, loss=1), "from 0 to"),
        (lambda: job_api.table("t", [[1, 2]]), "mappings from column to value"),
        (lambda: job_api.table("t", [{"a": "x" * 2**20}]), "at most 1 MiB"),
        (lambda: job_api.image("i", b"<svg onload=alert(1)>"), "PNG or JPEG"),
        (lambda: job_api.image("i", np.zeros((2, 2))), "is a ndarray"),
    ],
)
def test_what_cannot_be_shown_is_refused_in_the_jobs_own_code(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


def test_a_commands_results_reach_the_server_and_tensorboard_across_a_preemption(client, home, tmp_path):
    source = """
        import numpy, PIL.Image
        if job.restored():
            job.report(loss=float("nan"))
            job.report(70, loss=3, step=5)
            rows = [{"id": numpy.int64(7), "why": "=1"}, {"score": float("inf"), "why": None}]
            job.table("worst \\0 cases", rows)
            noise = numpy.random.default_rng(job.rank).integers(256, size=(400, 400, 3), dtype="uint8")
            job.image("noise", PIL.Image.fromarray(noise))
            sys.exit()
        job.report(loss=1 + job.rank)
        job.report(loss=2 + job.rank)
        if job.rank == 0:
            with job.saving():
                pass
        time.sleep(600)
    """
    job = client.train(write(tmp_path, source))
    await_checkpoints(client, job.id, 1)
    launcher_of(home, job.id, 1).terminate()
    assert client.wait(job.id).result.metrics == {"loss": 3, "step": 5}
    points = [(p.attempt, p.step, p.value) for p in client.outputs.points(job.id, "loss")]
    assert points == [(1, 1, 1), (1, 2, 2), (2, 3, None), (2, 70, 3)]
    assert starloom_json("jobs", "table", job.id, "worst \ufffd cases") == {
        "columns": ["id", "why", "score"],
        "rows": [[7, "=1", None], [None, None, "inf"]],
    }

    import PIL.Image
    import tensorflow as tf

    (tmp_path / "noise.png").write_bytes(client.outputs.image(job.id, "noise"))
    noise = np.random.default_rng(0).integers(256, size=(400, 400, 3), dtype="uint8")
    assert np.array_equal(PIL.Image.open(tmp_path / "noise.png"), noise)
    files = sorted(Path(client.assignment(job.id).folder).glob("tensorboard/events.out.tfevents.*"))
    events = [event for file in files for event in tf.compat.v1.train.summary_iterator(str(file))]
    read = [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == "loss"]
    np.testing.assert_equal(read, [(1, 1), (2, 2), (3, math.nan), (70, 3)])


def test_a_feed_job_charts_its_loss_auc_and_speed(client, tmp_path):
    samples = write_parts(tmp_path / "train", clicks(3000))
    job = client.wait(
        client.train(spec_for(samples, samples, model={"kind": "lr"}, training={"epochs": 3})).id
    )
    charted = {scalar.name: scalar for scalar in client.outputs.scalars(job.id)}
    assert charted["validation/auc"].steps == [47, 94, 141]
    assert charted["validation/auc"].latest == job.result.metrics["auc"]
    assert charted["train/auc"].latest == pytest.approx(job.result.metrics["auc"], abs=0.1)
    assert charted["train/loss"].means[0] == pytest.approx(math.log(2), abs=0.2)
    assert charted["train/loss"].latest == pytest.approx(job.result.metrics["train_loss"], abs=0.05)
    assert min(charted["train/samples_per_second"].means) > 0
    assert starloom_json("jobs", "list", "--model", "clicks", "--limit", 1)["jobs"][0]["id"] == job.id


def test_a_models_own_code_knows_its_rank_and_may_show_results(client, tmp_path):
    (tmp_path / "showing.py").write_text(
        "from starloom import job\nfrom starloom.feed.models import deepfm\n"
        "def model(inputs):\n    print(job.rank, 'of', job.size)\n"
        "    job.table('by', [{'rank': job.rank}])\n    return deepfm(inputs)\n"
    )
    samples = write_parts(tmp_path / "train", clicks(100))
    job = client.wait(
        client.train(
            write_spec(
                tmp_path, samples, name="own", model={"kind": "showing:model"}, resources={"workers": 2}
            )
        ).id
    )
    assert "[1] 1 of 2" in client.log(job.id).lines
    assert client.outputs.table(job.id, "by").rows == [[0]]


def test_a_command_that_reports_ever_new_names_is_stopped(client, tmp_path):
    spec = write(tmp_path, "while True: job.report(**{str(time.time_ns()): 1})", workers=1)
    assert "reported over 10,000 names" in client.wait(client.train(spec).id).failure.message
