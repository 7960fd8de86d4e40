"""An Airflow DAG in which Spark joins raw logs, and Starloom trains on the result as it is.

Starloom does no joins. Set PYSPARK_PYTHON to a Python that has PySpark, if Airflow's has not.
"""

import os
import sys

from airflow.sdk import task

from starloom.home import home
from starloom.operators.flows import batch_offline

JOINED = f"{home()}/examples/joined/" + "{{ dag_run.run_after.strftime('%Y%m%d-%H%M%S') }}"

dag = batch_offline(
    "feed_spark_join",
    spec="feed_spark_join.yaml",
    samples=JOINED,
    publish_if={"auc": ">= 0.7"},
    description="Join impressions with reads in Spark, and train on the result as it is.",
    tags=["starloom"],
)


@task.external_python(python=os.environ.get("PYSPARK_PYTHON", sys.executable), expect_airflow=False, dag=dag)
def join_logs(output: str) -> None:
    from pyspark.sql import SparkSession

    spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
    # These two stand in for your tables.
    impressions = spark.range(100_000).selectExpr(
        "id",
        "pmod(hash(id, 1), 200) AS user_id",
        "pmod(hash(id, 2), 50) AS article_id",
        "elt(1 + int(id % 3), 'android', 'ios', 'crawler') AS platform",
        "timestamp_seconds(1767225600 + 6 * id) AS shown_at",
    )
    reads = impressions.where(
        "rand(0) < 0.02 + 0.4 * int(article_id < 10) * int(platform = 'ios')"
    ).selectExpr("id", "5 + 100 * rand(1) AS seconds_read")
    joined = impressions.join(reads, "id", "left")
    joined.write.partitionBy("platform").mode("overwrite").parquet(f"file://{output}")


join_logs(JOINED) >> dag.get_task("pin_samples")
