"""Both Airflow DAGs of the backfill benchmark. They are copied beside its samples and its spec."""

import json
import sys
from pathlib import Path

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, CronDataIntervalTimetable
from pendulum import datetime

from starloom.operators.flows import batch_online

HERE = Path(__file__).parent
SETTINGS = json.loads((HERE / "settings.json").read_text())
START = datetime(2026, 1, 1, tz="UTC")
DATES = {"start_date": START, "end_date": START.add(hours=SETTINGS["partitions"] - 1)}

ours = batch_online(
    "ours", spec=SETTINGS["spec"], samples="samples/{start:%d%H}", schedule="@hourly", **DATES
)

with DAG(
    "cold", schedule=CronDataIntervalTimetable("@hourly", "UTC"), catchup=True, max_active_runs=1, **DATES
):
    hour, next_hour = (f"{{{{ data_interval_{which}.strftime('%d%H') }}}}" for which in ("start", "end"))
    BashOperator(
        task_id="train",
        bash_command=f"{Path(sys.executable).with_name('horovodrun')} --gloo -np 1 "
        f'{sys.executable} -m benchmarks.peers.cold_job "$SPEC" '
        f"{HERE}/samples/{hour} {HERE}/cold/{hour} {HERE}/cold/{next_hour} && rm -rf {HERE}/cold/{hour}",
        env=SETTINGS["environment"] | {"SPEC": json.dumps(SETTINGS["spec"])},
        append_env=True,
        cwd=SETTINGS["repository"],
    )
