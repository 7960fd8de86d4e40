"""Where Starloom's pages are within Airflow, and the links to them on a task's details."""

from typing import Any
from urllib.parse import urlencode, urlsplit

from airflow.sdk import BaseOperatorLink
from airflow.sdk.configuration import conf

#: Of the pages below Airflow's own root, and of their entry in its navigation.
PREFIX = "starloom"


def airflow_url() -> str:
    """Tells this Airflow's jobs from any other's."""
    return str(conf.get("api", "base_url", fallback="") or "http://localhost:8080").rstrip("/")


def airflow_path() -> str:
    """Empty, unless Airflow is below a proxy's path."""
    return urlsplit(airflow_url()).path


def page_path(path: str, **query: Any) -> str:
    """Of a page by itself."""
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")}, doseq=True)
    return f"{airflow_path()}/{PREFIX}/{path}{'?' * bool(given)}{given}"


def framed(page: str) -> str:
    """Of a page within Airflow's navigation."""
    return f"{airflow_path()}/plugin/{PREFIX}{page}"


class JobLink(BaseOperatorLink):
    name = "Starloom job"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        """Airflow asks the operator that has just run, which may not have got as far as its job."""
        task = {name: getattr(ti_key, name) for name in ("dag_id", "run_id", "task_id", "map_index")}
        return framed(operator.pages.get(self.name) or page_path("task", **task))


class ModelLink(BaseOperatorLink):
    name = "Starloom model"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return framed(operator.pages.get(self.name) or page_path("models"))
