"""`starloom jobs`."""

from typing import Annotated

import typer

from starloom.cli.following import finish, watch
from starloom.cli.options import Limit
from starloom.cli.output import AsJson, group, out, show, show_table
from starloom.client import Client
from starloom.errors import SpecError

app, by_default = group("List, inspect, cancel and replay jobs.")

JobId = Annotated[int, typer.Argument(metavar="ID", min=0)]


@by_default
def list_jobs(
    active: Annotated[bool, typer.Option("--active", help="Only those that have not ended.")] = False,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """List jobs, the newest first."""
    jobs = Client().jobs(active=active, limit=limit)
    if as_json:
        show({"jobs": [job.model_dump(mode="json") for job in jobs]}, as_json)
    else:
        rows = (
            (j.id, j.kind, j.model or j.subject, j.state, len(j.attempts), j.created, j.owner) for j in jobs
        )
        show_table(["job", "kind", "model", "state", "attempts", "created", "owner"], rows)


@app.command("show")
def show_job(job_id: JobId, as_json: AsJson = False) -> None:
    """Show a job's state, attempts and result."""
    job = Client().job(job_id)
    if as_json:
        show(job.model_dump(mode="json"), as_json)
        return
    attempts = [
        {"attempt": a.number, "from": a.started, "to": a.ended, "ended by": a.failure and a.failure.cause}
        | {"workers": a.workers, "on": " ".join(a.nodes) or None, "through": a.transport}
        for a in job.attempts
    ]
    fields = job.summary() | job.model_dump(
        include={"kind", "space", "user", "state", "reason", "workers", "priority", "progress"}
    )
    show(
        fields | {"owner": job.owner, "attempts": attempts, "failure": job.failure and job.failure.message},
        as_json,
    )


@app.command()
def logs(
    job_id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print what a job's workers wrote. Each line starts with its worker's rank."""
    client = Client()
    if as_json:
        if follow:
            watch(client, job_id)
        show({"lines": client.log(job_id).lines}, as_json)
        return
    for _, lines in client.follow(job_id):
        for line in lines:
            out.print(line)
        if not follow:
            return


@app.command()
def cancel(job_id: JobId, as_json: AsJson = False) -> None:
    """Stop a job, and wait until its workers are gone."""
    client = Client()
    client.cancel(job_id)
    show({"job": job_id, "state": client.wait(job_id).state}, as_json)


@app.command()
def rerun(
    job_id: JobId,
    local: Annotated[bool, typer.Option("--local", help="Replay it here, recording nothing.")] = False,
    from_start: Annotated[
        bool, typer.Option("--from-start", help="With --local: ignore its checkpoints.")
    ] = False,
    debug: Annotated[
        bool,
        typer.Option(
            "--debug", help="With --local: one worker, in this process, without XLA; pdb on an error."
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run a job again with its pinned spec, code and inputs: as a new job, or here for debugging."""
    client = Client()
    assignment = client.assignment(job_id)
    if local:
        from starloom.cli.replay import replay

        # A job that succeeded keeps only its last checkpoint, after which nothing is left to do.
        afresh = from_start or client.job(job_id).state == "succeeded"
        show(replay(client, assignment, from_start=afresh, debug=debug), as_json)
    elif from_start or debug:
        raise SpecError("--from-start and --debug go with --local.")
    else:
        finish(client, client.start(assignment.work, assignment.resources, assignment.code), as_json=as_json)
