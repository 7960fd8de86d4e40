"""Catching up on 30 hourly partitions under the real scheduler, against a cold `horovodrun` for each."""

import json
import shutil
import time
from datetime import datetime
from pathlib import Path

from benchmarks import homes
from starloom.cluster.environment import job_settings, process_settings
from starloom.spec.manifest import CheckpointRef
from starloom.spec.resources import Resources
from tests.live.airflow_up import Run, Up
from tests.support.engine import assert_same_state

PARTITIONS, PARTITION_ROWS = 30, 65_536


def _catch_up(up: Up, dag: str) -> float:
    """From the first run's start to the last one's end."""
    up.unpause(dag)
    runs: list[dict] = []
    while [run["state"] for run in runs].count("success") < PARTITIONS:
        time.sleep(5)
        runs = up.call("GET", f"/dags/{dag}/dagRuns")["dag_runs"]
        if failed := [run["dag_run_id"] for run in runs if run["state"] == "failed"]:
            raise SystemExit(Run(up, dag, failed[0]).log("train"))
    starts, ends = ([datetime.fromisoformat(run[key]) for run in runs] for key in ("start_date", "end_date"))
    return (max(ends) - min(starts)).total_seconds()


def measure() -> dict[str, float]:
    with homes.fresh_home() as (client, folder):
        dags, table, spec = folder / "dags", homes.rows(PARTITIONS * PARTITION_ROWS), homes.spec("hourly")
        for hour in range(PARTITIONS):
            homes.save(
                table.slice(hour * PARTITION_ROWS, PARTITION_ROWS),
                dags / f"samples/{1 + hour // 24:02}{hour % 24:02}",
            )
        environment = process_settings() | job_settings(Resources())
        settings = {
            "spec": spec,
            "partitions": PARTITIONS,
            "environment": environment,
            "repository": str(Path(__file__).parents[1]),
        }
        (dags / "settings.json").write_text(json.dumps(settings))
        shutil.copy(Path(__file__).parent / "peers/backfill_dags.py", dags)
        up = Up(folder / "home", dags, {})
        try:
            ours, cold = _catch_up(up, "ours"), _catch_up(up, "cold")
            [last] = (dags / "cold").glob("*/ref.json")
            assert_same_state(
                CheckpointRef.model_validate_json(last.read_bytes()), client.release_of("hourly").checkpoint
            )
            auc = homes.auc_of(client, "hourly")
        finally:
            up.stop()
    print(f"{PARTITIONS} partitions: batch_online {ours:.0f} s, cold jobs {cold:.0f} s.")
    print(f"Both end in the same bits, with AUC {auc:.4f}.")
    return {"backfill_vs_cold_jobs": cold / ours}
