"""Real workers under the real server are killed, frozen and robbed of checkpoints."""

import io
import os
import random
import signal
import time
from pathlib import Path

import pytest

from starloom.client import local_server
from starloom.cluster.local import LocalBackend
from starloom.spec.access import Credentials
from starloom.spec.attempt_folder import AttemptFolder
from starloom.worker.launcher import run_here
from tests.support import own_models
from tests.support.engine import assert_same_state, assign, local_attempt
from tests.support.processes import await_checkpoints, eventually, is_gone, launcher_of, server_of
from tests.support.samples import clicks, spec_for, write_parts, write_spec

ROWS, EPOCHS = 6000, 12


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    """Everything that has state: shuffling, dropout, batch norm, Adam, admission and eviction."""
    folder = tmp_path_factory.mktemp("recovery")
    return write_spec(
        folder,
        write_parts(folder / "train", clicks(ROWS, users=3000), [2500, 7, 3493], row_group_size=900),
        write_parts(folder / "validation", clicks(300, seed=1)),
        model={"dropout": 0.2, "batch_norm": True},
        embeddings={"min_count": 2, "max_idle_steps": 200, "max_memory": "120kB"},
        training={"optimizer": "adam", "epochs": EPOCHS, "batch_size": 48, "shuffle": {"rows": 1000}},
        checkpoints={"every": "20ms"},
        resources={"workers": 2},
    )


@pytest.fixture(scope="module")
def undisturbed(client, spec):
    job = client.wait(client.train(spec).id)
    assert (job.state, len(job.attempts), job.result.samples) == ("succeeded", 1, ROWS * EPOCHS)
    return job.result


def assert_ends_as(client, job_id, undisturbed):
    job = client.wait(job_id)
    assert job.state == "succeeded", job.failure
    assert (job.result.samples, job.result.metrics) == (undisturbed.samples, undisturbed.metrics)
    assert_same_state(undisturbed.checkpoint, job.result.checkpoint)
    return job


def test_kills_at_random_moments_change_no_bit(client, home, spec, undisturbed):
    job_id, chance = client.train(spec).id, random.Random(0)
    victims = ["worker 1", "worker 0", "launcher", "starting worker", "worker 1 politely", "worker 0"]
    for attempt, victim in enumerate(victims, start=1):
        launcher = launcher_of(home, job_id, attempt)
        if victim != "starting worker":
            await_checkpoints(client, job_id, attempt)
        time.sleep(chance.uniform(0, 0.3))
        workers = eventually(lambda: len(found := launcher.children()) == 2 and found)  # noqa: B023
        target = launcher if victim == "launcher" else sorted(workers, key=lambda w: w.pid)["1" in victim]
        target.send_signal(signal.SIGTERM if "politely" in victim else signal.SIGKILL)
        eventually(lambda: all(map(is_gone, workers)))  # noqa: B023

    job = assert_ends_as(client, job_id, undisturbed)
    assert [a.failure and a.failure.cause for a in job.attempts] == [*["crash"] * 4, "stopped", "crash", None]
    assert "Worker 1 was killed by signal 9" in job.attempts[0].failure.message
    assert sum("Resuming after step" in line for line in client.log(job_id).lines) == 5

    assert list(home.glob("attempts/*/credentials.json")) == []

    # Only the version is left, of all the checkpoints that these attempts wrote or half wrote.
    kept = Path(job.result.checkpoint.url).parent
    eventually(lambda: list(kept.parents[1].glob("attempt-*/*")) == [kept], ignoring=FileNotFoundError)


def test_a_killed_server_stops_nothing_and_the_next_adopts_the_workers(client, home, spec, undisturbed):
    job_id = client.train(spec).id
    await_checkpoints(client, job_id, 1)
    launcher, server = launcher_of(home, job_id, 1), server_of(home)
    launcher.suspend()
    server.kill()
    eventually(lambda: is_gone(server))

    assert client.job(job_id).state in ("starting", "running")
    assert server_of(home) != server
    launcher.resume()
    assert len(assert_ends_as(client, job_id, undisturbed).attempts) == 1


def test_a_damaged_checkpoint_is_refused_and_the_one_before_it_used(client, spec, undisturbed):
    job_id = client.train(spec).id
    await_checkpoints(client, job_id, 1, count=3)
    folder = Path(client.assignment(job_id).folder)
    local_server.stop()
    *_, before, newest = sorted(folder.glob("attempt-1/*"), key=lambda path: int(path.name.split("-")[1]))
    part = newest / "part-1-0.safetensors"
    content = bytearray(part.read_bytes())
    content[-1] ^= 1
    part.write_bytes(content)

    job = assert_ends_as(client, job_id, undisturbed)
    log = "\n".join(client.log(job_id).lines)
    assert job.attempts[0].failure.cause == "stopped"
    assert f"{part} is damaged" in log
    assert f"from {before}/manifest.json" in log


@pytest.fixture
def small(tmp_path):
    return write_parts(tmp_path / "clicks", clicks(200))


def test_a_stall_ends_the_job_with_every_stack(client, tmp_path, small):
    model = own_models.model("waiting", until="never", rank="1")
    spec = write_spec(tmp_path, small, model=model, resources={"workers": 2, "stall_timeout": "8s"})
    job = client.wait(client.train(spec).id)
    assert (job.state, job.failure.cause, len(job.attempts)) == ("failed", "stall", 1)
    _, waiter, sleeper = job.failure.message.split("\n\nWorker ")
    assert "in alltoall" in waiter
    assert "own_models.py" in sleeper


def test_an_exception_on_one_worker_fails_the_job_once_and_is_named(client, tmp_path, small):
    spec = write_spec(
        tmp_path, small, model=own_models.model("raising"), resources={"workers": 2, "shared_memory": False}
    )
    job = client.wait(client.train(spec).id)
    assert (job.state, len(job.attempts), job.model) == ("failed", 1, None)
    assert job.failure.message == "Worker 1 raised RuntimeError: the model's own fault"
    assert any(line.startswith("[1]") and "own_models.py" in line for line in client.log(job.id).lines)


def test_a_job_that_only_crashes_gives_up(client, tmp_path, small):
    job = client.wait(
        client.train(
            write_spec(tmp_path, small, model=own_models.model("dying"), resources={"restarts": 1})
        ).id
    )
    assert (job.state, job.failure.cause, len(job.attempts)) == ("failed", "crash", 2)


def test_a_file_that_changes_under_a_job_fails_it(client, tmp_path, small):
    go = tmp_path / "go"
    job_id = client.train(write_spec(tmp_path, small, model=own_models.model("waiting", until=str(go)))).id
    eventually(lambda: any("waiting for" in line for line in client.log(job_id).lines))
    os.utime(f"{small}/part-0.parquet")
    go.touch()
    assert "part-0.parquet was changed or removed" in client.wait(job_id).failure.message


def test_looking_at_an_attempt_that_is_about_to_start_takes_nothing_from_it(tmp_path, small):
    folder, backend = AttemptFolder(tmp_path / "attempt"), LocalBackend(tmp_path, slots=1)
    folder.prepare(assign(spec_for(small), tmp_path), Credentials())
    backend.observe(local_attempt("attempt"), {})
    assert folder.credentials.exists()
    backend.release(local_attempt("attempt"))
    assert not folder.credentials.exists()


def test_a_stop_that_comes_before_the_workers_do_is_not_lost(tmp_path, small):
    (folder := AttemptFolder(tmp_path)).stop.touch()
    outcome = run_here(assign(spec_for(small), tmp_path), Credentials(), folder.path, io.StringIO())
    assert (outcome.failure.cause, folder.progress.exists()) == ("stopped", False)


def test_what_a_worker_raises_when_its_peer_is_killed_is_not_taken_for_the_cause(client, tmp_path, small):
    (tmp_path / "bereaved.py").write_text(
        "import os, pathlib, time\n"
        "def build(inputs, flag):\n"
        "    if os.environ['HOROVOD_RANK'] == '1':\n"
        "        pathlib.Path(flag).touch()\n"
        "        os.kill(os.getpid(), 9)\n"
        "    while not os.path.exists(flag):\n"
        "        time.sleep(0.001)\n"
        "    raise ValueError('the peer is gone')\n"
    )
    model = {"kind": "bereaved:build", "options": {"flag": str(tmp_path / "flag")}}
    spec = write_spec(tmp_path, small, model=model, resources={"workers": 2, "restarts": 0})
    assert client.wait(client.train(spec).id).failure.message.startswith("Worker 1 was killed")
