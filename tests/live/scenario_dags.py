"""Copied into the DAG folder of the live tests' Airflow, beside the data that they write."""

import os
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG
from pendulum import datetime

from starloom.operators.catalog import PinSamplesOperator
from starloom.operators.flows import batch_offline
from starloom.operators.jobs import TrainOperator

HERE = Path(__file__).parent


def small(name, **sections):
    return {
        "name": name,
        "data": {"label": "click"},
        "features": {"categorical": ["user", "item"]},
        **sections,
    }


for name, shared_memory in (("ratings", True), ("ratings_gloo", False)):
    globals()[name] = batch_offline(
        name,
        spec={
            "name": name,
            "data": {"label": "liked", "user": "user_id"},
            "features": {
                "categorical": ["user_id", "movie_id"],
                "multi_valued": [{"name": "genres", "separator": "|"}],
                "numeric": ["year"],
            },
            "training": {"batch_size": 512},
            "resources": {"workers": 2, "shared_memory": shared_memory},
        },
        samples=f"{os.environ.get('STARLOOM_TEST_DATA')}/movietweetings/train.csv",
        validation=f"{os.environ.get('STARLOOM_TEST_DATA')}/movietweetings/validation.csv",
        publish_if={"auc": ">= 0.76"},
        export_to="exported",
    )

daily = batch_offline(
    "daily",
    spec=small("daily"),
    samples="s3://samples/dt={start:%Y-%m-%d}",
    aws_conn_id="minio",
    schedule="@daily",
    start_date=datetime(2026, 3, 1, tz="Asia/Shanghai"),
    end_date=datetime(2026, 3, 3, tz="Asia/Shanghai"),
)

strict = batch_offline(
    "strict", spec=small("strict"), samples="clicks", validation="clicks", publish_if={"auc": "> 1"}
)

unlabelled = batch_offline(
    "unlabelled",
    spec=small("unlabelled", data={"label": "clicked"}),
    samples="clicks",
    default_args={"retries": 2, "retry_delay": timedelta(0)},
)


class FailsOnce(TrainOperator):
    """Its first try dies after starting the job."""

    def execute(self, context):
        self.is_first_try = context["ti"].try_number == 1
        return super().execute(context)

    def defer(self, **arguments):
        if self.is_first_try:
            raise RuntimeError("The task's machine went away.")
        super().defer(**arguments)


for name, operator, arguments in (
    ("held", TrainOperator, {}),
    ("retried", FailsOnce, {"retries": 1, "retry_delay": timedelta(0)}),
    ("hurried", TrainOperator, {"execution_timeout": timedelta(seconds=15)}),
):
    with DAG(name):
        model = {"kind": "own_models:waiting", "options": {"until": str(HERE / "go")}}
        samples = PinSamplesOperator(task_id="pin", samples="clicks").output
        operator(task_id="train", spec=small(name, model=model), samples=samples, **arguments)
