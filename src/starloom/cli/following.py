"""Showing a job's log and progress until it ends."""

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from starloom.cli.output import err, show
from starloom.client import Client
from starloom.errors import StarloomError
from starloom.spec.api import JobView


def watch(client: Client, job_id: int) -> JobView:
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        TimeElapsedColumn(),
    )
    reason = None
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as bars:
        bar = bars.add_task("", total=None, detail="")
        for job, lines in client.follow(job_id):
            for line in lines:
                err.print(line)
            if reason != (reason := job.reason) and reason:
                err.print(f"Job {job.id}: {reason}")
            now = job.progress
            detail = [f"{now.samples_per_second:,.0f}/s"] if now and now.samples_per_second else []
            detail += [f"loss {now.loss:.4f}"] if now and now.loss is not None else []
            detail += [f"lag {now.lag:,}"] if now and now.lag is not None else []
            bars.update(
                bar,
                description=f"Job {job.id}: {now.phase if now else job.state}",
                total=max(now.total, now.done, 1) if now else 1,
                completed=now.done if now else 0,
                detail="  ".join(detail),
            )
    return job


def finish(client: Client, job: JobView, *, as_json: bool, detach: bool = False) -> None:
    """See a job that this command started through. Ctrl-C cancels it."""
    if detach:
        show({"job": job.id, "state": job.state}, as_json)
        return
    try:
        job = watch(client, job.id)
    except KeyboardInterrupt:
        client.cancel(job.id)
        err.print(f"Cancelled job {job.id}.")
        raise
    if job.failure:
        raise StarloomError(job.why_ended)
    show(job.summary(), as_json)
