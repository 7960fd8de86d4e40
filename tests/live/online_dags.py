"""Copied into the DAG folder of the online flows' tests, beside the partitions that they write."""

import json
from datetime import timedelta
from pathlib import Path

from pendulum import datetime

from starloom.operators.flows import batch_online, streaming_prediction, streaming_training

HERE = Path(__file__).parent
SETTINGS = json.loads((HERE / "settings.json").read_text())
START = datetime(2026, 3, 1, tz="Asia/Shanghai")


def hourly(name, hours, start=START, **arguments):
    return batch_online(
        name,
        spec=SETTINGS["spec"] | {"name": name},
        samples=f"{name}/{{start:%d-%H}}",
        schedule="@hourly",
        start_date=start,
        end_date=start + timedelta(hours=hours - 1),
        poke_interval=timedelta(seconds=1),
        **arguments,
    )


def fail_once(context):
    if context["data_interval_start"] == START + timedelta(hours=4) and context["ti"].try_number == 1:
        raise RuntimeError("The task's machine went away.")


retrying = {"retries": 1, "retry_delay": timedelta(seconds=5), "pre_execute": fail_once}
backfilled = hourly("backfilled", 32, default_args=retrying, max_active_runs=2)
crowded = hourly("crowded", 4, max_active_runs=2)
autumn = hourly(
    "autumn",
    5,
    datetime(2026, 11, 1, tz="America/New_York"),
    wait_for_partition=timedelta(seconds=1),
    if_missing="skip",
)

often = {"kafka_conn_id": "events", "schedule": timedelta(seconds=6)}
training = streaming_training("training", spec="stream.yaml", publish_if={"auc": ">= 0.7"}, **often)
predicting = streaming_prediction("predicting", model="live", **SETTINGS["topics"], **often)
