"""Any command on a job's workers, through a real server."""

import tempfile
import textwrap
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from starloom.errors import SpecError
from starloom.spec.loading import load_any
from starloom.spec.manifest import Position
from starloom.spec.work import Evaluate, Export, Predict
from starloom.storage import folders
from starloom.storage.checkpoints import Checkpoint
from starloom.storage.folder import FolderStore
from starloom.training.checkpointer import Checkpointer
from starloom.training.communicator import Communicator
from tests.support.engine import STORES, silent
from tests.support.processes import await_checkpoints, eventually, launcher_of, starloom_json


def write(folder, source, workers=2, command="python main.py", **keys):
    (folder / "main.py").write_text(
        f"import os, sys, time\nfrom starloom import job\n{textwrap.dedent(source)}"
    )
    keys["resources"] = {"workers": workers} | keys.get("resources", {})
    (folder / "job.yaml").write_text(yaml.safe_dump({"name": "any", "command": command} | keys))
    return folder / "job.yaml"


def exported(client, model, folder):
    job = client.wait(client.start(Export(model=model, destination=str(folder / "out"))).id)
    return Path(job.result.output)


def test_a_command_gets_its_rank_and_inputs_and_what_it_saves_becomes_a_version(client, tmp_path):
    (tmp_path / "pictures/cats").mkdir(parents=True)
    for name, text in {
        "a b.txt": "miaow",
        "_DSC1.jpg": "x",
        "empty": "",
        "_SUCCESS": "",
        ".DS_Store": "x",
    }.items():
        (tmp_path / "pictures/cats" / name).write_text(text)
    (tmp_path / "helper.py").write_text("FACTOR = 7")
    source = """
        import helper
        print(*(os.environ[name] for name in ("HOROVOD_RANK", "RANK", "WORLD_SIZE", "MASTER_ADDR", "OWN")))
        with job.timing("input"):
            time.sleep(0.2)
        job.report(score=helper.FACTOR + job.rank, undefined=float("nan"))
        job.finish(sys.argv[1:] + sorted(os.listdir(job.mounted("pictures") / "cats")))
        if job.rank == 0:
            with job.saving() as folder:
                (folder / "heard").write_text((job.mounted("pictures") / "cats/a b.txt").read_text())
    """
    command = ["python", "main.py", "$HOME; two words"]
    path = write(tmp_path, source, command=command, inputs={"pictures": "pictures"}, env={"OWN": "x"})
    result = starloom_json("train", path)
    assert result["metrics"] == {"score": 7, "undefined": None}
    assert result["value"] == [command[2], "_DSC1.jpg", "a b.txt", "empty"]
    assert result["shares"]["input"] > 0
    assert {"[0] 0 0 2 127.0.0.1 x", "[1] 1 1 2 127.0.0.1 x"} <= set(client.log(result["job"]).lines)
    assert (exported(client, result["model"], tmp_path) / "heard").read_text() == "miaow"

    samples = client.pin([str(tmp_path / "pictures")])
    with pytest.raises(SpecError, match="only a command can evaluate it"):
        client.start(Evaluate(model=result["model"], samples=samples))
    with pytest.raises(SpecError, match="works only with a feed model"):
        client.start(Predict(model=result["model"], samples=samples, output=str(tmp_path / "s.parquet")))


def test_a_command_goes_on_from_what_it_saved_after_a_preemption_and_a_kill(client, home, tmp_path):
    source = f"""
        seen = eval((job.restored() / "seen").read_text()) if job.restored() else []
        while not os.path.exists("{tmp_path}/enough"):
            seen.append((len(seen), os.getpid(), job.is_preempted()))
            time.sleep(0.02)
            if job.wants_checkpoint():
                with job.saving() as folder:
                    (folder / "seen").write_text(repr(seen))
        job.finish(seen)
    """
    job_id = client.train(write(tmp_path, source, checkpoints={"every": "200ms"})).id
    await_checkpoints(client, job_id, 1)
    launcher_of(home, job_id, 1).terminate()
    await_checkpoints(client, job_id, 2)
    launcher_of(home, job_id, 2).children()[0].children()[0].kill()
    await_checkpoints(client, job_id, 3)
    (tmp_path / "enough").touch()
    job = client.wait(job_id)
    numbers, processes, _ = zip(*job.result.value, strict=True)
    assert (list(numbers), len(set(processes))) == (list(range(len(numbers))), 3)
    assert [attempt.failure and attempt.failure.cause for attempt in job.attempts] == [
        "stopped",
        "crash",
        None,
    ]


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ("raise KeyError('no such picture')", "error", "Worker 1 raised KeyError: 'no such picture'"),
        ("print('no room'); sys.exit(3)", "error", "worker 1 exited with code 3. Its last line was: no room"),
        ("job.saving().__enter__()", "error", "Only worker 0 saves"),
        ("job.mounted('nothing')", "error", 'The job has no input "nothing"'),
        ("pass", "stall", 'main.py", line 6'),
    ],
)
def test_a_fault_ends_every_process_and_is_named(client, tmp_path, fault, cause, words):
    source = f"""
        print("child", __import__("subprocess").Popen(["sleep", "600"], start_new_session=True).pid)
        if job.rank: {fault}
        time.sleep(600)
    """
    patience = {"stall_timeout": 2 if cause == "stall" else 600}
    job = client.wait(client.train(write(tmp_path, source, resources=patience)).id)
    assert (job.failure.cause, words in job.failure.message) == (cause, True), job.failure.message
    children = [int(line.split()[-1]) for line in client.log(job.id).lines if "] child " in line]
    assert children
    eventually(lambda: not any(map(psutil.pid_exists, children)), 20)


def test_a_worker_that_fails_after_worker_0_has_finished_fails_the_job(client, tmp_path):
    job = client.wait(client.train(write(tmp_path, "time.sleep(job.rank); sys.exit(job.rank)")).id)
    assert (job.state, job.failure.message) == ("failed", "The command of worker 1 exited with code 1.")


def test_a_command_that_saves_nothing_makes_no_version_and_a_missing_program_is_named(client, tmp_path):
    job = client.wait(client.train(write(tmp_path, "", name="plain")).id)
    assert (job.state, job.model, client.versions("plain")) == ("succeeded", None, [])
    job = client.wait(client.train(write(tmp_path, "", command="pyhton main.py")).id)
    assert '"pyhton" cannot be run' in job.failure.message


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"command": "python a.py | tee log"}, "no shell reads this"),
        ({"command": "true", "env": {"RANK": "0"}}, "is set for each worker"),
        ({"command": []}, "command"),
    ],
)
def test_a_mistake_in_a_command_is_refused(keys, words):
    with pytest.raises(SpecError, match=words):
        load_any({"name": "n"} | keys)


@given(st.dictionaries(st.from_regex(r"([ab]/){0,2}[a: é]{0,2}\.x", fullmatch=True), st.binary(max_size=40)))
def test_a_folder_comes_back_as_it_was_saved(files):
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setattr(folders, "_PART_BYTES", 16)
        (source := Path(scratch, "source")).mkdir()
        for name, content in files.items():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_bytes(content)
        checkpointer = Checkpointer(STORES, f"{scratch}/store", 1, 60, Communicator(), silent())
        ref = checkpointer.save(Position(), lambda _: folders.pieces_of(source))
        folders.unpack(
            Checkpoint(STORES, ref), FolderStore(0), str(back := Path(scratch, "back")), lambda: None
        )
        assert {str(path.relative_to(back)): path.read_bytes() for path in back.rglob("*.x")} == files


def test_a_stock_horovod_script_on_three_workers_matches_one(client, tmp_path):
    source = """
        import horovod.tensorflow as hvd, numpy as np
        hvd.init()
        x, w = np.random.default_rng(0).normal(size=(20, 3))[hvd.rank() :: hvd.size()], np.zeros(3)
        for step in range(5):
            w -= 0.1 * hvd.allreduce((x @ w - 1) @ x, op=hvd.Sum).numpy() / 20
        job.finish(w)
    """
    x, w = np.random.default_rng(0).normal(size=(20, 3)), np.zeros(3)
    for _ in range(5):
        w -= 0.1 * (x @ w - 1) @ x / 20
    job = client.wait(client.train(write(tmp_path, source, 3)).id)
    assert job.result.value == pytest.approx(w.tolist()), job.failure
