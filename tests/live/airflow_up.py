"""`starloom up` as a process, and its Airflow's REST API."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from urllib.parse import quote

import httpx
import psutil

from tests.support.processes import eventually, free_port


class Up:
    def __init__(self, home, dags, environment, logins=()):
        self.home = home
        command = [
            sys.executable,
            "-m",
            "starloom",
            "up",
            "--json",
            "--port",
            str(free_port()),
            "--dags",
            dags,
            *(f"--login={name}" for name in logins),
        ]
        self.process = subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE)
        self.login = json.loads(self.process.stdout.readline())
        self.http = httpx.Client(base_url=f"{self.login['airflow']}/api/v2", trust_env=False, timeout=60)
        answer = httpx.post(
            f"{self.login['airflow']}/auth/token",
            json={key: self.login[key] for key in ("username", "password")},
            trust_env=False,
        )
        self.http.headers["Authorization"] = f"Bearer {answer.json()['access_token']}"

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.communicate(timeout=120)

    def call(self, method, path, **options):
        # On SQLite, Airflow's audit entry can wait for a lock whose holder waits for the event loop that the
        # entry blocks. After 5 s it answers 500, having done nothing, or 503, having undone a backfill.
        for _ in range(3):
            if (answer := self.http.request(method, path, **options)).status_code not in (500, 503):
                break
        assert answer.is_success, answer.text
        return answer.json() if answer.content else None

    def unpause(self, dag):
        eventually(lambda: self.http.patch(f"/dags/{dag}", json={"is_paused": False}).is_success)

    def trigger(self, dag, run, **conf):
        self.unpause(dag)
        self.call(
            "POST", f"/dags/{dag}/dagRuns", json={"dag_run_id": run, "logical_date": None, "conf": conf}
        )
        return Run(self, dag, run)

    def part(self, name):
        [process] = [
            p
            for p in psutil.Process(self.process.pid).children()
            if name in " ".join(p.cmdline()).replace("_", "-")
        ]
        return process

    @contextmanager
    def frozen(self, *names):
        """Stop some of Airflow's parts, at a moment when none of them holds its database's lock."""
        processes = [p for part in map(self.part, names) for p in (part, *part.children(recursive=True))]
        with closing(sqlite3.connect(self.home / "airflow/airflow.db", timeout=60)) as database:
            database.execute("BEGIN EXCLUSIVE")
            _signal(processes, signal.SIGSTOP)
        try:
            yield
        finally:
            _signal(processes, signal.SIGCONT)


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Run:
    def __init__(self, up, dag, run):
        self.up, self.dag, self.id = up, dag, run
        self.path = f"/dags/{dag}/dagRuns/{quote(run, safe='')}"

    def task(self, task):
        return self.up.call("GET", f"{self.path}/taskInstances/{task}")

    def wait(self):
        return eventually(
            lambda: (s := self.up.call("GET", self.path)["state"]) in ("success", "failed") and s, 300
        )

    def log(self, task, attempt=1):
        return json.dumps(self.up.call("GET", f"{self.path}/taskInstances/{task}/logs/{attempt}"))

    def mark_failed(self, task):
        self.up.call("PATCH", f"{self.path}/taskInstances/{task}", json={"new_state": "failed"})

    def clear(self, task):
        request = {"dag_run_id": self.id, "task_ids": [task], "dry_run": False, "only_failed": False}
        self.up.call("POST", f"/dags/{self.dag}/clearTaskInstances", json=request)

    def jobs(self, client, task="train"):
        """The oldest first."""
        return [
            job
            for job in reversed(client.jobs())
            if job.owner.kind == "task" and job.owner.instance[1:4] == (self.dag, self.id, task)
        ]
