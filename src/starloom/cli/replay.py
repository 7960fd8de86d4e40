"""Replaying a job on this machine, with the caller's own credentials, into a scratch folder."""

import os
import pdb
import sys
import tempfile
import traceback
from pathlib import Path

from starloom.cli.output import err
from starloom.client import Client
from starloom.cluster.environment import job_settings, process_settings
from starloom.errors import SpecError, StarloomError
from starloom.home import home
from starloom.spec import code
from starloom.spec.access import Access, Credentials
from starloom.spec.work import Assignment, Export, Predict, Result, Run, Stage, Standing
from starloom.worker.launcher import run_here


def replay(client: Client, original: Assignment, *, from_start: bool, debug: bool) -> dict[str, object]:
    if isinstance(original.work, Standing):
        raise SpecError("A stream cannot be replayed here. Copy its records with `starloom data stage`.")
    if debug and isinstance(original.work, Run):
        raise SpecError("--debug: a command runs in a process of its own. Start that under a debugger.")
    (replays := home() / "replays").mkdir(exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f"job-{original.job}-", dir=replays))
    work = original.work
    if isinstance(work, Predict):
        work = work.model_copy(update={"output": str(scratch / "scores.parquet")})
    elif isinstance(work, Export | Stage):
        work = work.model_copy(update={"destination": str(scratch / work.kind)})
    changes = {
        "work": work,
        "folder": str(scratch / "store"),
        "resume": [] if from_start else original.resume,
    }
    assignment = original.model_copy(update=changes)
    access = Access.from_environment()
    links = {
        url: link for snapshot in original.snapshots.values() for url, link in client.mount(snapshot).items()
    }
    credentials = Credentials(user=access, stores={"": access}, links=links)
    err.print(f"Replaying job {original.job} in {scratch}")
    if debug:
        result: Result | None = _run_in_this_process(assignment, credentials, scratch)
    else:
        outcome = run_here(assignment, credentials, scratch / "attempt", sys.stderr)
        if outcome.failure:
            raise StarloomError(f"The replay failed: {outcome.failure.message}")
        result = outcome.result
    assert result
    return {"job": original.job, "folder": str(scratch)} | result.model_dump(exclude_none=True)


def _run_in_this_process(assignment: Assignment, credentials: Credentials, scratch: Path) -> Result:
    os.environ.update(process_settings() | job_settings(assignment.resources))
    code.unpack(assignment.code, scratch / "code")
    sys.path.insert(0, str(scratch / "code"))

    from starloom.training.communicator import Communicator
    from starloom.training.reporter import Reporter, log_to
    from starloom.training.tensors import run_eagerly
    from starloom.worker.jobs import run_job

    run_eagerly()
    log_to(sys.stderr)
    try:
        return run_job(assignment, lambda: credentials, Communicator(), Reporter(0, lambda _: None), scratch)
    except Exception as error:
        if sys.stdin.isatty():
            traceback.print_exc()
            pdb.post_mortem(error.__traceback__)
        raise
