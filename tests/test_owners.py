"""Which of Airflow's answers are definite. The live tests ask a real Airflow."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from starloom.server.owners import AirflowApi
from starloom.spec.api import AirflowLogin, TaskOwner

OWNER = TaskOwner(
    airflow="", dag_id="d", run_id="manual__a+b?c", task_id="t", map_index=4, try_number=1, max_tries=2
)


def ask(status, body):
    class Airflow(BaseHTTPRequestHandler):
        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(201, {"access_token": "jwt"})

        def do_GET(self):
            assert self.path == "/prefix/api/v2/dags/d/dagRuns/manual__a%2Bb%3Fc/taskInstances/t/4"
            self.answer(*((status, body) if self.headers["Authorization"] == "Bearer jwt" else (401, {})))

    with HTTPServer(("127.0.0.1", 0), Airflow) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            login = AirflowLogin(
                url=f"http://127.0.0.1:{server.server_port}/prefix", username="u", password="p"
            )
            return AirflowApi(login).why_gone(OWNER)
        finally:
            server.shutdown()


@pytest.mark.parametrize("state", ["deferred", "running", "scheduled", "queued", "up_for_retry", None])
def test_a_task_that_may_still_run_keeps_its_job(state):
    assert ask(200, {"state": state, "max_tries": 2}) is None


@pytest.mark.parametrize(
    ("status", "body", "reason"),
    [
        (200, {"state": "failed", "max_tries": 2}, "marked failed"),
        (200, {"state": "skipped", "max_tries": 2}, "marked skipped"),
        (200, {"state": None, "max_tries": 3}, "cleared"),
        (404, {"detail": "The Task Instance with dag_id: `d` was not found"}, "deleted"),
    ],
)
def test_a_task_that_has_ended_or_gone_loses_it(status, body, reason):
    assert reason in ask(status, body)


@pytest.mark.parametrize("status", [403, 404, 500, 502])
def test_anything_else_is_no_answer(status):
    with pytest.raises(httpx.HTTPError):
        ask(status, "default backend")
