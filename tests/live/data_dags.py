"""Copied into the DAG folder of the Airflow that trains from the real stores."""

import json
import os
from datetime import timedelta

from airflow.sdk import DAG

from starloom.operators.catalog import MountDatasetOperator
from starloom.operators.flows import batch_offline
from starloom.operators.jobs import TrainOperator
from starloom.operators.sensors import PartitionSensor

ROOTS = json.loads(os.environ["DATA_DAGS_ROOTS"])
CONNECTIONS = {"hdfs_conn_id": "warehouse", "aws_conn_id": "rgw", "cos_conn_id": "cos"}
SMALL = {"name": "small", "data": {"label": "click"}, "features": {"categorical": ["user", "item"]}}

for store, exported_to in (("hdfs", "rgw"), ("rgw", "cephfs"), ("cephfs", "hdfs")):
    globals()[store] = batch_offline(
        store,
        spec="long.yaml",
        samples=f"{ROOTS[store]}/clicks",
        export_to=f"{ROOTS[exported_to]}/models",
        **CONNECTIONS,
    )

staged = batch_offline(
    "staged",
    spec=SMALL,
    samples=f"{ROOTS['hdfs']}/late",
    wait_for_marker=timedelta(minutes=5),
    stage_to=f"{ROOTS['cos']}/staged",
    **CONNECTIONS,
)

with DAG("impatient"):
    PartitionSensor(
        task_id="wait", samples=f"{ROOTS['hdfs']}/never", timeout=3, soft_fail=True, **CONNECTIONS
    )

with DAG("mounted", default_args={"conn_id": "reader"}):
    TrainOperator(
        task_id="train", spec=SMALL, samples=MountDatasetOperator(task_id="mount", dataset="logs").output
    )
