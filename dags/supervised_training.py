"""An Airflow DAG that trains an image classifier on two workers, and publishes it if it is good.

Its samples are Fashion-MNIST, by Zalando Research (MIT): `apt install dataset-fashion-mnist`.
"""

from starloom.operators.flows import supervised

dag = supervised(
    "supervised_training",
    spec="supervised_training.yaml",
    publish_if={"accuracy": ">= 0.91"},
    description="Train an image classifier on Fashion-MNIST, and publish it if it is good.",
    tags=["starloom"],
)
