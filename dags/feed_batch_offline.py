"""An Airflow DAG that trains a click model on each day's samples, and publishes it if it is good."""

from airflow.sdk import get_current_context, task
from pendulum import datetime

from starloom.home import home
from starloom.operators.flows import batch_offline
from starloom.operators.intervals import fill

CLICKS = f"{home()}/examples/clicks/dt={{start:%Y-%m-%d}}"

dag = batch_offline(
    "feed_batch_offline",
    spec="feed_batch_offline.yaml",
    samples=f"{CLICKS}/train.parquet",
    validation=f"{CLICKS}/validation.parquet",
    publish_if={"auc": ">= 0.7"},
    schedule="@daily",
    start_date=datetime(2026, 1, 1, tz="UTC"),
    description="Train a click model on each day's samples, and publish it if it is good.",
    tags=["starloom"],
)


@task(dag=dag)
def generate_clicks() -> None:
    """Stands in for the pipeline that writes your samples."""
    from starloom.clicks import write_clicks

    write_clicks(fill(CLICKS, get_current_context()))


generate_clicks() >> [dag.get_task("pin_samples"), dag.get_task("pin_validation")]
