"""Starloom installed as users install it, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UV = ROOT / ".venv/bootstrap/bin/uv"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree as a commit, so that changes not yet committed are tested too."""
    copy = tmp_path / "repository"
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    for name in filter(lambda name: os.path.lexists(ROOT / name), names):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run("git", *command, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Only the first test installs the libraries. Each installs Starloom anew, and Horovod."""
    run(UV, "venv", "--python", sys.executable, path := tmp_path_factory.mktemp("environment"))
    yield path
    shutil.rmtree(path)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_starloom_runs_the_demo(repository, environment, tmp_path, source):
    url = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(UV, "build", "--python", sys.executable, "--out-dir", tmp_path / "dist", cwd=repository)
        url = next(tmp_path.glob("dist/*.whl")).as_uri()
    run(UV, "pip", "uninstall", "--python", environment, "starloom", "horovod")
    run(
        UV,
        "pip",
        "install",
        "--python",
        environment,
        "-c",
        ROOT / "requirements.txt",
        f"starloom[all] @ {url}",
    )
    shutil.rmtree(repository)

    program = environment / "bin/starloom"
    options = {"cwd": tmp_path, "env": os.environ | {"STARLOOM_HOME": str(tmp_path / "home")}}
    try:
        before = subprocess.run([program, "doctor"], capture_output=True, text=True, check=False, **options)
        assert (before.returncode, "starloom install-horovod" in before.stdout) == (1, True)
        result = json.loads(run(program, "demo", "--json", **options))
        assert (result["model"], result["published"]) == ("demo-ctr@1", True)
    finally:
        run(program, "server", "stop", **options)
