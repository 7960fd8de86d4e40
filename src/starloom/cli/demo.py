"""`starloom demo`: one run of the example DAG, without a scheduler."""

import time
from datetime import UTC, datetime

from starloom.cli import horovod_build
from starloom.cli.following import watch
from starloom.cli.local_airflow import LocalAirflow
from starloom.cli.output import AsJson, err, show
from starloom.cli.processes import interrupt_on_signals, stop_trees
from starloom.client import Client
from starloom.errors import StarloomError
from starloom.home import home
from starloom.spec.api import JobView, TaskOwner

_DAG = "feed_batch_offline"


def demo(as_json: AsJson = False) -> None:
    """Run the batch offline DAG on generated clicks, with two Horovod workers."""
    horovod_build.ensure_installed(err)
    interrupt_on_signals()
    client = Client()
    airflow = LocalAirflow(home() / "airflow-demo", "http://demo.invalid")
    with err.status("Preparing Airflow"):
        airflow.prepare()
    earlier = {job.id for job in client.jobs()}

    def its_jobs() -> list[JobView]:
        new = (job for job in reversed(client.jobs()) if job.id not in earlier)
        return [job for job in new if isinstance(job.owner, TaskOwner) and job.owner.airflow == airflow.url]

    err.print(f"Running the DAG {_DAG}: generate clicks, pin them, train, evaluate and publish.")
    run = airflow.start("dags", "test", _DAG, datetime.now(UTC).date().isoformat())
    followed: list[JobView] = []
    try:
        while True:
            has_ended = run.poll() is not None
            followed += [watch(client, job.id) for job in its_jobs()[len(followed) :]]
            if has_ended:
                break
            time.sleep(0.2)
    finally:
        stop_trees([run])
        for job in its_jobs():
            client.cancel(job.id)
    version = client.version(followed[0].model) if followed and followed[0].model else None
    if run.returncode or version is None or version.published is None:
        reasons = [job.why_ended for job in followed if job.failure]
        raise StarloomError(" ".join(["The demo's DAG failed.", *reasons, f"See {airflow.log_of('dags')}."]))
    show(followed[0].summary() | {"published": True}, as_json)
    err.print(f"Next: `starloom models show {version.model}`, or `starloom up` for Airflow's pages.")
