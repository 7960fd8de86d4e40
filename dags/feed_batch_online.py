"""An Airflow DAG that goes on training a click model on each hour's samples, in order."""

from airflow.sdk import get_current_context, task
from pendulum import datetime

from starloom.home import home
from starloom.operators.flows import batch_online
from starloom.operators.intervals import fill

CLICKS = f"{home()}/examples/hourly/{{start:%Y-%m-%d-%H}}"

dag = batch_online(
    "feed_batch_online",
    spec="feed_batch_online.yaml",
    samples=f"{CLICKS}/train.parquet",
    validation=f"{CLICKS}/validation.parquet",
    publish_if={"auc": ">= 0.6, >= served - 0.01"},
    schedule="@hourly",
    start_date=datetime(2026, 1, 1, 0, tz="UTC"),
    end_date=datetime(2026, 1, 1, 3, tz="UTC"),
    description="Go on training a click model on each hour's samples, in order.",
    tags=["starloom"],
)


@task(dag=dag)
def generate_clicks() -> None:
    """Stands in for the pipeline that writes your samples."""
    from starloom.clicks import write_clicks

    write_clicks(fill(CLICKS, get_current_context()), train_rows=50_000, validation_rows=10_000)


generate_clicks() >> dag.get_task("train")
