"""What it takes to mend a lineage's stale intervals."""

import secrets
from collections.abc import Sequence

from starloom.server.lineage import Lineage
from starloom.server.tables import Job
from starloom.spec.access import Access
from starloom.spec.api import JobRequest, UserOwner

#: If one of a rebuild's jobs fails, the rest have nothing to wait for.
_PATIENCE = 1e-3


def wanted(lineage: Lineage, active: Sequence[Job]) -> list[tuple[Job, Job | None]]:
    """In order, each job whose result is or will be stale, and the job that is already redoing it."""
    stale = {link.end: link.version.job for link in lineage.stale() if link.version}
    underway, base = {}, lineage.base_before()
    for job in active:
        if (
            not (job.interval and base)
            or job.failure
            or (job.space, job.subject) != (lineage.space, lineage.name)
        ):
            continue
        # A queued job is given its parent only when it starts.
        if job.state == "queued" or lineage.descends(job.interval.start, job.base):
            underway[job.interval.end] = job
        elif job.interval.end > base.end:
            stale[job.interval.end] = job
    return [(stale[end], underway.get(end)) for end in sorted(stale)]


def repeat(lineage: Lineage, old: Job, before: Job | None, user: str, access: Access) -> JobRequest:
    """`before` is the job that redoes the stale interval before it."""
    assert old.interval
    heir = lineage.heir(old.interval.start)
    before = before or (heir.version.job if heir and heir.version else None)
    # A rerun may have added features, which those after it must then have too.
    model = before if before and len(before.spec.features.all) > len(old.spec.features.all) else old
    data = old.spec.data.model_copy(update={"derived": old.spec.data.derived | model.spec.data.derived})
    changes = {
        "spec": old.spec.model_copy(update={"features": model.spec.features, "data": data}),
        "interval": old.interval.model_copy(update={"base": None, "patience": _PATIENCE}),
    }
    return JobRequest(
        key=f"rebuild-{secrets.token_hex(8)}",
        work=old.work.model_copy(update=changes),
        owner=UserOwner(name=user),
        resources=old.resources,
        code=model.code,
        access=access,
    )
