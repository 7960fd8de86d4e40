"""An Airflow DAG that keeps a click model training on Kafka. It needs a `kafka_default` connection."""

from starloom.operators.flows import streaming_training

dag = streaming_training(
    "feed_streaming_training",
    spec="feed_streaming_training.yaml",
    kafka_conn_id="kafka_default",
    publish_if={"auc": ">= 0.6"},
    max_lag=1_000_000,
    description="Keep a click model training on a Kafka topic.",
    tags=["starloom"],
)
