"""`starloom jobs`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from starloom.cli.following import finish, watch
from starloom.cli.options import Cursor, Limit
from starloom.cli.output import (
    AsJson,
    group,
    out,
    show,
    show_page,
    show_record,
    show_records,
    show_table,
    words,
)
from starloom.client import Client
from starloom.errors import SpecError
from starloom.spec.api import JobState

app, by_default = group("List, inspect, cancel and replay jobs.")

JobId = Annotated[int, typer.Argument(metavar="ID", min=0)]


@by_default
def list_jobs(
    active: Annotated[bool, typer.Option("--active", help="Only those that have not ended.")] = False,
    state: JobState | None = None,
    kind: str | None = None,
    user: str | None = None,
    model: Annotated[str | None, typer.Option(help="The name of one that they train or use.")] = None,
    dataset: Annotated[str | None, typer.Option(help="The name of one that they read.")] = None,
    dag: Annotated[str | None, typer.Option(help="The id of the DAG that started them.")] = None,
    everywhere: Annotated[bool, typer.Option("--everywhere", help="In all your spaces.")] = False,
    limit: Limit = 50,
    cursor: Cursor = None,
    as_json: AsJson = False,
) -> None:
    """List jobs, the newest first."""
    jobs = Client().jobs(
        active=active,
        state=state,
        kind=kind,
        user=user,
        model=model,
        dataset=dataset,
        dag_id=dag,
        everywhere=everywhere,
        limit=limit,
        cursor=cursor,
    )
    rows = ((j.id, j.kind, j.model or j.subject, j.state, len(j.attempts), j.created, j.owner) for j in jobs)
    show_page(
        "jobs", jobs, as_json, (["job", "kind", "model", "state", "attempts", "created", "owner"], rows)
    )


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
    rank: Annotated[int | None, typer.Option(min=0, help="Only this worker's lines.")] = None,
    tail: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="Only so many of the last lines.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print what a job's workers wrote. Each line starts with its worker's rank."""
    client, mark = Client(), "" if rank is None else f"[{rank}] "
    if follow and tail:
        raise SpecError("--follow prints the whole log, so it does not go with --tail.")
    if follow and as_json:
        watch(client, job_id)
    pages: Iterable[list[str]] = (lines for _, lines in client.follow(job_id))
    if as_json or not follow:
        pages = [client.outputs.last_lines(job_id, tail, rank=rank) if tail else client.log(job_id).lines]
    lines = (line for page in pages for line in page if line.startswith(mark))
    if as_json:
        show({"lines": list(lines)}, as_json)
    for line in lines:
        out.print(line)


@app.command()
def scalars(
    job_id: JobId,
    name: Annotated[str | None, typer.Argument(help="Print all of this one's points.")] = None,
    as_json: AsJson = False,
) -> None:
    """List what a job has charted, or one scalar's points."""
    if name is not None:
        show_records("points", Client().outputs.points(job_id, name), as_json)
        return
    found = Client().outputs.scalars(job_id)
    show_page(
        "scalars",
        found,
        as_json,
        (["name", "points", "step", "latest"], ((s.name, s.count, s.steps[-1], s.latest) for s in found)),
    )


@app.command()
def results(job_id: JobId, as_json: AsJson = False) -> None:
    """List a job's tables and images."""
    show_records("results", Client().outputs.exhibits(job_id), as_json)


@app.command()
def table(job_id: JobId, name: str, as_json: AsJson = False) -> None:
    """Print one of a job's tables."""
    found = Client().outputs.table(job_id, name)
    show_record(found, as_json) if as_json else show_table(list(map(words, found.columns)), found.rows)


@app.command()
def image(
    job_id: JobId, name: str, file: Annotated[Path, typer.Argument(help="Gets the PNG or JPEG.")]
) -> None:
    """Save one of a job's images."""
    try:
        file.write_bytes(Client().outputs.image(job_id, name))
    except OSError as error:
        raise SpecError(f"{file}: {error.strerror}.") from None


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
