"""Copied into the DAG folder of the Airflow whose pages are tested."""

from starloom.operators.flows import batch_offline

spec = {"name": "watched", "data": {"label": "click"}, "features": {"categorical": ["user", "item"]}}
dag = batch_offline(
    "watched", spec=spec | {"resources": {"threads": 1}}, samples="clicks", validation="clicks"
)
