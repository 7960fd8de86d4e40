"""Cancelling jobs whose task is gone or whose DAG is paused, on a definite answer and never on silence."""

import logging
from datetime import timedelta
from urllib.parse import quote

import httpx

from starloom.server import jobs
from starloom.server.catalog import Catalog
from starloom.server.tables import Airflow, now
from starloom.spec.api import AirflowLogin, DagOwner, TaskOwner, UserOwner
from starloom.spec.locations import is_loopback
from starloom.spec.work import Failure

log = logging.getLogger(__name__)

_ENDED_STATES = {"success", "failed", "skipped", "upstream_failed", "removed"}

#: Where Airflow cannot be asked, a job whose trigger was killed waits this long for another
#: trigger to claim it, because Airflow also kills triggers when it hands them over.
RELEASE_GRACE = timedelta(seconds=25)


class AirflowApi:
    def __init__(self, login: AirflowLogin) -> None:
        self._login = login
        self._http = httpx.Client(base_url=login.url, timeout=10, trust_env=not is_loopback(login.url))

    def log_in(self) -> None:
        credentials = {"username": self._login.username, "password": self._login.password.get_secret_value()}
        self._http.headers.pop("Authorization", None)
        token = self._http.post("auth/token", json=credentials).raise_for_status().json()["access_token"]
        self._http.headers["Authorization"] = f"Bearer {token}"

    def why_gone(self, owner: TaskOwner | DagOwner) -> str | None:
        """Why this task or DAG no longer wants its job, or None if it does. Raises if that is not known."""
        return self._why_task_gone(owner) if isinstance(owner, TaskOwner) else self._why_dag_gone(owner)

    def _get(self, path: str) -> httpx.Response:
        answer = self._http.get(path)
        if answer.status_code in (401, 403):
            self.log_in()
            answer = self._http.get(path)
        return answer

    def _why_dag_gone(self, owner: DagOwner) -> str | None:
        answer = self._get(f"api/v2/dags/{quote(owner.dag_id, safe='')}")
        if answer.status_code == 404 and owner.dag_id in answer.json()["detail"]:
            return "Its DAG was deleted."
        return "Its DAG is paused." if answer.raise_for_status().json()["is_paused"] else None

    def _why_task_gone(self, owner: TaskOwner) -> str | None:
        dag, run, task = (quote(part, safe="") for part in (owner.dag_id, owner.run_id, owner.task_id))
        path = f"api/v2/dags/{dag}/dagRuns/{run}/taskInstances/{task}"
        answer = self._get(path + (f"/{owner.map_index}" if owner.map_index >= 0 else ""))
        # A proxy in front of an Airflow that is down may answer 404 too, but not in these words.
        if answer.status_code == 404 and "Task Instance with dag_id" in answer.text:
            return "Its task was deleted."
        instance = answer.raise_for_status().json()
        if instance["state"] in _ENDED_STATES:
            return f"Its task is marked {instance['state']}."
        if instance["state"] == "restarting" or instance["max_tries"] != owner.max_tries:
            return "Its task was cleared."
        return None


class OwnerWatch:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._apis: dict[bytes, AirflowApi] = {}

    def check(self) -> None:
        questions = []
        with self._catalog.transaction() as session:
            for job in jobs.active(session):
                if isinstance(job.owner, UserOwner) or job.failure:
                    continue
                if airflow := session.get(Airflow, job.owner.airflow):
                    questions.append((job.id, job.owner, airflow.sealed_login))
                elif job.released and now() - job.released > RELEASE_GRACE:
                    jobs.stop(
                        job, Failure(cause="cancel", message="Its task was cleared or marked as ended.")
                    )
        silent = set()
        for job_id, owner, login in questions:
            if login in silent:
                continue
            try:
                reason = self._api(login).why_gone(owner)
            except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
                log.warning("Airflow at %s gave no answer about job %d: %r", owner.airflow, job_id, error)
                if isinstance(error, httpx.TransportError):
                    silent.add(login)
                continue
            if reason:
                with self._catalog.transaction() as session:
                    job = jobs.find(session, job_id)
                    if job.owner == owner:
                        jobs.stop(job, Failure(cause="cancel", message=reason))

    def _api(self, sealed_login: bytes) -> AirflowApi:
        if sealed_login not in self._apis:
            self._apis[sealed_login] = AirflowApi(self._catalog.unseal(AirflowLogin, sealed_login))
        return self._apis[sealed_login]
