"""An Airflow DAG that keeps scoring requests from Kafka. It needs a `kafka_default` connection."""

from starloom.operators.flows import streaming_prediction

dag = streaming_prediction(
    "feed_streaming_prediction",
    model="demo-ctr-live",
    requests="requests",
    scores="scores",
    kafka_conn_id="kafka_default",
    max_lag=10_000,
    description="Keep scoring requests from Kafka with the model that is served.",
    tags=["starloom"],
)
