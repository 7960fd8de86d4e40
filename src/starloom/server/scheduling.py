"""Between the catalog and the planner: what it is told, and what follows from its plan."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from starloom.cluster.backend import Backend
from starloom.cluster.planner import plan, refusal
from starloom.cluster.state import Cluster, Demand, Plan
from starloom.errors import SpecError, UnavailableError
from starloom.server import assignments, mounts, submission
from starloom.server.catalog import Catalog
from starloom.server.people import Caller
from starloom.server.tables import Job, Quota, now
from starloom.spec import api, locations
from starloom.spec.schema import Record, Seconds
from starloom.spec.work import Compact, Standing, outputs_of


class Policy(Record):
    patience: Seconds = Cluster.patience
    grow_after: Seconds = Cluster.grow_after


@dataclass
class Scheduler:
    backend: Backend
    policy: Policy = field(default_factory=Policy)
    #: A new server that does not know of these costs at most one more eviction.
    _promised: Collection[int] = ()

    def submit(
        self, session: Session, catalog: Catalog, caller: Caller, space: str, request: api.JobRequest
    ) -> Job:
        """A new job that could never start is refused."""
        if session.scalar(select(Job.id).filter_by(key=request.key)):
            return submission.submit(session, catalog, caller, space, request)
        resources = self.backend.settle(request.resources_wanted)
        job = submission.submit(
            session, catalog, caller, space, request.model_copy(update={"resources": resources})
        )
        catalog.check_lasting(job.store, "starloom spaces set-store")
        self.backend.check_reach(space, _paths(session, job))
        if not self.backend.is_admitted_elsewhere:
            with suppress(UnavailableError):  # it will wait, and say why
                if why := refusal(self.cluster(session, []), self._demand(session, job)):
                    raise SpecError(f"This job can never start. {why}")
        return job

    def decide(self, session: Session, jobs: Sequence[Job]) -> Plan:
        """For the jobs that have workers, and those that are ready for them."""
        queued = [job for job in jobs if not job.has_workers]
        for job in queued:
            job.ready = job.ready or now()
        try:
            cluster = self.cluster(session, jobs)
        except UnavailableError as error:
            return Plan(waits={job.id: str(error) for job in queued})
        if self.backend.is_admitted_elsewhere:
            return Plan(starts={job.id: {} for job in queued})
        decided = plan(cluster)
        self._promised = decided.promised
        return decided

    def cluster(self, session: Session, jobs: Sequence[Job]) -> Cluster:
        return replace(
            self.backend.survey(),
            jobs=[self._demand(session, job) for job in jobs],
            quotas={(quota.space, quota.kind): quota.amount for quota in session.scalars(select(Quota))},
            promised=self._promised,
            now=now().timestamp(),
            patience=self.policy.patience,
            grow_after=self.policy.grow_after,
        )

    def _demand(self, session: Session, job: Job) -> Demand:
        is_background = isinstance(job.work, Standing | Compact)
        request = self.backend.request(assignments.resources(session, job), is_background=is_background)
        running = job.attempts[-1] if job.has_workers else None
        return Demand(
            id=job.id,
            space=job.space,
            priority=job.resources.priority,
            since=(running.started if running else job.ready or now()).timestamp(),
            waited=job.waited,
            is_endless=isinstance(job.work, Standing),
            placement=running.layout.placement if running else {},
            is_leaving=bool(running and (running.eviction or job.failure)),
            **request._asdict(),
        )


def _paths(session: Session, job: Job) -> set[str]:
    """Those of the job's locations that are on some machine's own disks."""
    snapshots = assignments.pinned(session, job).values()
    mounted = mounts.resolve(session, job.user, snapshots)
    urls = {file.url for snapshot in snapshots for file in snapshot.files}
    urls |= {job.store.url, *outputs_of(job.work), *(target.file.url for target in mounted.values())}
    return {url for url in urls if not locations.scheme_of(url)}
