"""The jobs of a lineage, with real workers from the warm pool."""

from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

from starloom.client import local_server
from starloom.spec.lineage import Interval
from starloom.spec.loading import load_spec
from starloom.spec.work import Evaluate, Train
from tests.support.engine import assert_same_state
from tests.support.processes import eventually, is_gone, server_of, starloom, starloom_json
from tests.support.samples import clicks, spec_for, write_parts, write_spec


def at(hour):
    return datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=hour)


def train(client, folder, hour, table=None, **interval):
    spec = load_spec(spec_for(None, data={"split": {"share": 0.2}})).spec
    samples = client.pin([write_parts(folder / str(hour), table or clicks(2000, seed=hour))])
    interval = Interval(
        start=at(hour), end=at(hour + 1), origin=at(0), gate={"auc": ">= served - 0.05"}, **interval
    )
    return client.wait(client.start(Train(spec=spec, samples=samples, interval=interval)).id)


def test_a_partition_is_checked_scored_by_its_parent_trained_judged_and_rebuilt(client, tmp_path):
    first, second = train(client, tmp_path, 0), train(client, tmp_path, 1)
    metrics = second.result.metrics
    by_parent = client.wait(
        client.start(Evaluate(model=first.model, samples=client.version(second.model).train)).id
    )
    assert metrics["parent/auc"] == by_parent.result.metrics["auc"] != metrics["served/auc"]
    assert (client.version("clicks").model, 1500 < second.result.samples < 1700) == (second.model, True)

    table = clicks(2000)
    broken = train(
        client, tmp_path, 2, table.drop_columns("user").append_column("user", pa.nulls(2000, pa.string()))
    )
    assert (broken.failure.cause, broken.model) == ("check", None)
    assert '100.0% of "user" is missing' in broken.failure.message
    assert "has a version, clicks@2" in starloom("models", "skip", "clicks", at(1), at(2)).stderr
    assert "timezone" in starloom("models", "skip", "clicks", "2026-01-01 02:00", at(3)).stderr
    assert starloom_json("models", "skip", "clicks", at(2), at(3))["kind"] == "skipped"
    last = train(client, tmp_path, 3)
    assert client.version(last.model).parent == second.model

    train(client, tmp_path, 0)
    assert [link["stale"] for link in starloom_json("models", "lineage", "clicks")["lineage"]] == [
        True,
        False,
        True,
        False,
        False,
    ]
    assert starloom_json("models", "rebuild", "clicks")["models"] == ["clicks@5", "clicks@6"]
    assert_same_state(*(client.release_of(model).checkpoint for model in (last.model, "clicks")))


_SPY = """
import os, sys, keras
def build(inputs):
    is_warm = "starloom.feed.rehearsal" in sys.modules
    print("seen", hasattr(keras, "left_behind"), "LEFT_BEHIND" in os.environ, is_warm)
    keras.left_behind = os.environ["LEFT_BEHIND"] = "x"
    return {"click": keras.layers.Dense(1)(inputs["item"])}
"""


@pytest.mark.parametrize("warm", [True, False])
def test_nothing_passes_from_one_job_to_the_next_and_the_pool_can_be_lost(
    client, home, tmp_path, monkeypatch, warm
):
    local_server.stop()
    monkeypatch.setenv("STARLOOM_WARM_POOL", str(warm))
    (tmp_path / "spy.py").write_text(_SPY)
    spec = write_spec(
        tmp_path, write_parts(tmp_path / "clicks", clicks(100)), name="spy", model={"kind": "spy:build"}
    )

    def run():
        job = client.wait(client.train(spec).id)
        assert (job.state, len(job.attempts)) == ("succeeded", 1)
        assert f"[0] seen False False {warm}" in client.log(job.id).lines
        return server_of(home).children()

    if warm:
        [pool] = run()
        assert run() == [pool]
        # TensorFlow's runtime, which is what opens a GPU, has threads.
        assert not [name for task in pool.threads() if (name := thread_name(pool, task)).startswith("tf_")]
        pool.kill()
        eventually(lambda: not pool.is_running())
    pools = run()
    local_server.stop()
    eventually(lambda: all(map(is_gone, pools)))


def thread_name(process, task):
    with open(f"/proc/{process.pid}/task/{task.id}/comm") as file:
        return file.read()
