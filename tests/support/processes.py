"""Waiting for other processes, and finding the ones that a test started."""

import json
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil


def eventually(condition, seconds=120, ignoring=(), pause=0.1):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(ignoring):
            if value := condition():
                return value
        time.sleep(pause)
    raise AssertionError(f"Still not so after {seconds} s.")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def launcher_of(home, job, attempt):
    [pid_file] = eventually(lambda: list(home.glob(f"attempts/{job}-*-{attempt}/pid")))
    return psutil.Process(int(pid_file.read_text()))


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def server_of(home):
    return psutil.Process(json.loads((home / "server.json").read_text())["pid"])


def starloom(*arguments, **options):
    command = [sys.executable, "-m", "starloom", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def starloom_json(*arguments, **options):
    done = starloom(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def await_checkpoints(client, job_id, attempt, count=1):
    def reached():
        job = client.job(job_id)
        assert job.is_active, job
        return len(job.attempts) == attempt and job.progress and job.progress.checkpoints >= count

    eventually(reached)
