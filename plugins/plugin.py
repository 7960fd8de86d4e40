"""What Airflow finds through the `airflow.plugins` entry point. Every one of its processes imports this."""

from importlib import import_module
from typing import Any

from airflow.plugins_manager import AirflowPlugin

from starloom.operators.links import PREFIX, page_path


async def _pages(scope: Any, receive: Any, send: Any) -> None:
    """Only the API server pays for loading them."""
    await import_module("starloom.plugins.app").app(scope, receive, send)


_TASK = "dag_id={DAG_ID}&run_id={RUN_ID}&task_id={TASK_ID}&map_index={MAP_INDEX}"


class StarloomPlugin(AirflowPlugin):
    name = "starloom"
    fastapi_apps = [{"app": _pages, "url_prefix": f"/{PREFIX}", "name": "Starloom"}]  # noqa: RUF012
    external_views = [  # noqa: RUF012
        {
            "name": "Starloom",
            "destination": "nav",
            "nav_top_level": True,
            "url_route": PREFIX,
            "href": page_path("jobs"),
            "icon": page_path("static/icon.svg"),
        },
        {
            "name": "Starloom",
            "destination": "task_instance",
            "url_route": f"{PREFIX}-job",
            "href": f"{page_path('task')}?{_TASK}",
            "icon": page_path("static/icon.svg"),
        },
    ]
