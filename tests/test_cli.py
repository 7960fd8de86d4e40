"""The command line, as users run it."""

import json
import signal
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from tests.support import own_models
from tests.support.engine import assert_same_state
from tests.support.processes import eventually, is_gone, launcher_of, starloom, starloom_json
from tests.support.samples import clicks, write_parts, write_spec

pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("it's [bold]mine")
    rows = [f"{row:05},u{row % 7},{row % 7 < 3}" for row in range(900)]
    (folder / "clicks.csv").write_text("\n".join(["id,user,click", *rows]))
    write_spec(folder, "clicks.csv", "clicks.csv", features={"categorical": ["user"]})
    return folder


@pytest.fixture(scope="module")
def trained(home, folder):
    return starloom_json("train", folder / "spec.yaml")


def test_train_prints_the_version_and_its_metrics(trained, folder):
    assert (trained["model"], trained["samples"], trained["attempts"]) == ("clicks@1", 900, 1)
    assert trained["metrics"]["auc"] == 1
    assert starloom_json("models", "show", "clicks@1")["files"] == [str(folder / "clicks.csv")]
    assert str(folder / "clicks.csv") in starloom("models", "show", "clicks@1").stdout


def test_predict_scores_in_order_and_keeps_ids_as_they_were_written(trained, folder):
    result = starloom_json(
        "predict", "clicks", "clicks.csv", "--output", "out/scores.parquet", "--keep", "id,user", cwd=folder
    )
    scores = pq.read_table(result["output"]).to_pydict()
    assert scores["id"] == [f"{row:05}" for row in range(900)]
    assert [score > 0.5 for score in scores["score"]] == [row % 7 < 3 for row in range(900)]


def test_predict_never_writes_over_its_input(trained, folder):
    done = starloom("predict", "clicks@1", "clicks.csv", "--output", "clicks.csv", cwd=folder)
    assert "is one of the input files" in done.stderr
    assert (folder / "clicks.csv").read_text().startswith("id,user")


def test_jobs_and_models_are_listed_shown_and_published(trained):
    assert trained["job"] in [job["id"] for job in starloom_json("jobs", "list")["jobs"]]
    assert "succeeded" in starloom("jobs").stdout
    assert "attempt 1" in starloom("jobs", "show", trained["job"]).stdout
    assert "[0] Epoch 1: auc 1.00000" in starloom("jobs", "logs", trained["job"]).stdout
    assert "unpublished" in starloom("models").stdout
    assert starloom_json("models", "publish", "clicks@1") == {"model": "clicks@1", "status": "served"}


@pytest.mark.parametrize("options", [[], ["--debug"]])
def test_a_local_rerun_makes_the_same_model_and_records_nothing(trained, client, options):
    before = len(client.jobs())
    replayed = starloom_json("jobs", "rerun", trained["job"], "--local", *options)
    assert_same_state(
        client.version("clicks@1").checkpoint, replayed["checkpoint"]["url"], 1e-5 if options else 0
    )
    assert len(client.jobs()) == before


def test_a_bad_label_fails_once_makes_no_version_and_replays_from_the_checkpoint(client, tmp_path):
    rows = [f"u{row % 7},{'maybe' if row == 50_000 else row % 2}" for row in range(50_001)]
    (tmp_path / "clicks.csv").write_text("\n".join(["user,click", *rows]))
    settings = {"training": {"shuffle": False, "batch_size": 1024}, "checkpoints": {"every": "1ms"}}
    spec = write_spec(
        tmp_path,
        "clicks.csv",
        name="bad",
        features={"categorical": ["user"]},
        resources={"workers": 2},
        **settings,
    )
    message = f'{tmp_path}/clicks.csv, line 50002: label "click" is "maybe"; expected 0/1 or true/false.'

    done = starloom("train", spec, "--json")
    [job] = client.jobs(limit=1)
    assert (done.returncode, json.loads(done.stdout)) == (1, {"error": f"Job {job.id} failed: {message}"})
    assert "Traceback" not in done.stderr
    assert (len(job.attempts), client.versions("bad")) == (1, [])

    replayed = starloom("jobs", "rerun", job.id, "--local")
    assert "Resuming after step" in replayed.stderr
    assert message in replayed.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "nowhere.yaml"], "nowhere.yaml: No such file"),
        (["predict", "clocks@1", "clicks.csv", "-o", "x"], 'Did you mean "clicks"?'),
        (["predict", "clicks@1", "nothing", "-o", "x"], "There are no samples at"),
        (["predict", "clicks@1", "clicks.csv", "-o", "x", "--keep", "score"], 'two columns named "score"'),
        (["jobs", "show", "999"], "There is no job 999."),
    ],
)
def test_mistakes_get_one_line_and_start_nothing(trained, client, folder, arguments, message):
    before = len(client.jobs())
    done = starloom(*arguments, cwd=folder)
    assert (done.returncode, done.stderr.count("\n"), len(client.jobs())) == (1, 1, before)
    assert message in done.stderr


@pytest.mark.parametrize("how", ["ctrl-c", "cancel"])
def test_a_job_is_cancelled_and_its_workers_go(client, home, tmp_path, how):
    spec = write_spec(
        tmp_path,
        write_parts(tmp_path / "clicks", clicks(100)),
        model=own_models.model("waiting", until="never"),
    )
    command = [sys.executable, "-m", "starloom", "train", spec]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as training:
        next(line for line in training.stderr if "waiting for" in line)
        [job] = client.jobs(active=True)
        workers = launcher_of(home, job.id, 1).children()
        if how == "ctrl-c":
            training.send_signal(signal.SIGINT)
        else:
            assert starloom_json("jobs", "cancel", job.id)["state"] == "cancelled"
        assert training.wait() != 0
    assert client.wait(job.id).state == "cancelled"
    eventually(lambda: all(map(is_gone, workers)))


def test_doctor_finds_nothing_wrong_here():
    report = starloom_json("doctor")
    assert {check["check"]: check["ok"] for check in report["checks"]}.items() >= {
        ("horovod", True),
        ("server", True),
    }
