"""The loop that moves jobs from state to state.

It keeps nothing that matters in memory: each pass reads the catalog and the backend afresh, so a
new server takes over wherever the last one stopped.
"""

import logging
import time
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from typing import Literal

from sqlalchemy import select
from sqlalchemy.orm import Session

from starloom.cluster.backend import Backend, Observation
from starloom.cluster.planner import plan
from starloom.errors import DamagedError, StarloomError, UnavailableError
from starloom.server import assignments, checkpoints, endings, intervals, jobs, mounts, retention, streams
from starloom.server.catalog import Catalog
from starloom.server.people import Caller
from starloom.server.releases import Announcer
from starloom.server.tables import Attempt, Job, now
from starloom.spec import locations
from starloom.spec.access import Credentials
from starloom.spec.manifest import manifest_path
from starloom.spec.work import Compact, Failure, Outcome, PredictStream, Standing, Train, TrainStream
from starloom.storage.checkpoints import find_manifest

log = logging.getLogger(__name__)

#: How long an ended attempt waits for its store to say which checkpoints it left.
_STORE_PATIENCE_SECONDS = 600


@dataclass
class Controller:
    catalog: Catalog
    backend: Backend
    #: While set, nothing starts, and running jobs save their place and go back to the queue.
    draining: bool = False
    _silent_since: dict[int, float] = field(default_factory=dict)
    #: When each running job's links are next renewed. A new server renews them at once.
    _renew_at: dict[int, datetime] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._announcer = Announcer(self.catalog)

    def tick(self) -> int:
        """One pass. Gives how many jobs the server has to stay up for."""
        with self.catalog.transaction() as session:
            for job in jobs.active(session):
                if job.deadline and now() > job.deadline:
                    jobs.stop(job, Failure(cause="timeout", message="It ran out of time."))
                if objection := mounts.objection(session, job):
                    jobs.stop(job, Failure(cause="cancel", message=objection))
        tended = self.tend()
        return len(tended) if self.draining else self._admit()

    def tend(self) -> dict[int, bool]:
        """The cheap part of a pass, for the jobs that have workers. Gives whether each one's have ended."""
        with self.catalog.transaction() as session:
            started = session.scalars(
                select(Job.id).where(Job.state.in_(("starting", "running"))).order_by(Job.id)
            ).all()
        ended = dict.fromkeys(started, False)
        for job_id in started:
            try:
                ended[job_id] = self._tend(job_id)
            except Exception:
                log.exception("Job %d could not be tended.", job_id)
        self._announcer.write_pending()
        return ended

    def _admit(self) -> int:
        with self.catalog.transaction() as session:
            active = jobs.active(session)
            waits = _hold_back(session, active)
            ready = [job for job in active if job.state == "queued" and job not in waits]
            # A stream would hold its slot for good, and would pile up deltas while its compaction waited.
            starts = [job.id for job in ready if isinstance(job.work, Standing | Compact)]
            running = [
                job.id
                for job in active
                if job.state in ("starting", "running") and not isinstance(job.work, Standing | Compact)
            ]
            decided = plan(
                self.backend.capacity(), running, [job.id for job in ready if job.id not in starts]
            )
            for job in active:
                if reason := waits.get(job) or decided.waits.get(job.id):
                    job.waiting_for = reason
        for job_id in (*starts, *decided.starts):
            self._start(job_id)
        return len(active)

    def _start(self, job_id: int) -> None:
        try:
            credentials = self._credentials(job_id)
            # The attempt is recorded first, so that no worker ever runs without the catalog knowing.
            with self.catalog.transaction() as session:
                job = jobs.find(session, job_id)
                if job.state != "queued":
                    return
                if isinstance(job.work, TrainStream) and not job.attempts:
                    streams.bind(session, job)
                assignment, reads = assignments.assign(session, job, len(job.attempts) + 1)
                job.attempts.append(attempt := Attempt(job_id=job.id, number=assignment.attempt, reads=reads))
                job.state, job.waiting_for, name = "starting", None, attempt.name
                purpose = f"for attempt {attempt.number} of job {job.id} in space {job.space}"
                mounts.record(session, Caller.named(session, job.user), job.datasets, purpose)
        except StarloomError as error:
            cause: Literal["crash", "input"] = "crash" if isinstance(error, UnavailableError) else "input"
            with self.catalog.transaction() as session:
                if (job := jobs.find(session, job_id)).state == "queued":
                    jobs.fail(job, Failure(cause=cause, message=str(error)))
            return
        self.backend.start(name, assignment, credentials)

    def _credentials(self, job_id: int) -> Credentials:
        """With new links, for which the grants are checked again."""
        self._renew_at[job_id] = now() + mounts.LINK_LIFETIME / 6
        with self.catalog.transaction() as session:
            job = jobs.find(session, job_id)
            credentials = assignments.credentials(session, self.catalog, job)
            targets = mounts.resolve(session, job.user, assignments.pinned(session, job).values())
        return credentials.model_copy(update={"links": mounts.sign(self.catalog, targets)})

    def _renew_links(self, job_id: int, name: str) -> None:
        if job_id in self._renew_at and now() < self._renew_at[job_id]:
            return
        try:
            if (credentials := self._credentials(job_id)).links:
                self.backend.renew(name, credentials)
        except StarloomError as error:
            log.warning("The links of job %d were not renewed: %s", job_id, error)

    def _tend(self, job_id: int) -> bool:
        with self.catalog.transaction() as session:
            job = jobs.find(session, job_id)
            attempt = job.attempts[-1]
            name, folder = attempt.name, job.folder
        if job.failure or self.draining:
            self.backend.stop(name)
        # Observed before the manifests are read, so that an ended attempt's are all seen.
        seen = self.backend.observe(name)
        if outcome := seen.outcome:
            self.backend.release(name)
            self._renew_at.pop(job_id, None)
        elif not job.failure:
            self._renew_links(job_id, name)
        if isinstance(job.work, Train | TrainStream | Compact) and (
            outcome or _written(seen) > attempt.manifests
        ):
            try:
                self._accept_manifests(job, attempt, folder)
                self._silent_since.pop(job_id, None)
            except StarloomError as error:
                log.warning("Job %d: %s", job_id, error)
                waited = time.monotonic() - self._silent_since.setdefault(job_id, time.monotonic())
                if outcome and (waited > _STORE_PATIENCE_SECONDS or job.failure or _is_final(outcome)):
                    outcome = Outcome(failure=outcome.failure or Failure(cause="crash", message=str(error)))
                else:
                    outcome = None
        if not outcome and job.state == "running" and not isinstance(job.work, PredictStream):
            return False
        with self.catalog.transaction() as session:
            job = jobs.find(session, job_id)
            if outcome:
                self._silent_since.pop(job_id, None)
                endings.conclude(session, job, outcome, _written(seen))
                log.info("Job %d is %s after attempt %d.", job.id, job.state, attempt.number)
            elif seen.progress:
                job.state = "running"
                if isinstance(job.work, PredictStream) and seen.progress.model:
                    # It has loaded its model. Once it has scored, its group's offsets count as a checkpoint.
                    job.attempts[-1].reads, job.attempts[-1].manifests = [], int(seen.progress.done > 0)
        return outcome is not None

    def _accept_manifests(self, job: Job, attempt: Attempt, folder: str) -> None:
        store = self.catalog.open_store(job.store)
        for number in count(attempt.manifests + 1):
            path = manifest_path(attempt.number, number)
            try:
                if (found := find_manifest(store, locations.join(folder, path))) is None:
                    return
                with self.catalog.transaction() as session:
                    current = jobs.find(session, job.id)
                    row = checkpoints.accept(session, current, *found)
                    current.attempts[-1].manifests, current.attempts[-1].reads = number, []
                    if isinstance(job.work, TrainStream) and streams.revise(
                        session, current, row, found[1].position
                    ):
                        retention.expire_versions(
                            session, job.space, job.subject, job.work.spec.checkpoints.keep_versions
                        )
            except DamagedError as error:
                log.warning("Job %d: %s", job.id, error)
                with self.catalog.transaction() as session:
                    current = jobs.find(session, job.id)
                    current.attempts[-1].manifests = number
                    checkpoints.abandon(session, current, path)
                if isinstance(job.work, TrainStream):
                    # Its later deltas build on this one, so it must go back to the one before.
                    self.backend.stop(attempt.name)


def _hold_back(session: Session, active: list[Job]) -> dict[Job, str]:
    """Why each queued job must wait for another, whatever room there is."""
    waits = {}
    for job, verdict in intervals.hold_back(session, active).items():
        if isinstance(verdict, Failure):
            jobs.fail(job, verdict)
        else:
            waits[job] = verdict
    for job in active:
        if job.state == "queued" and isinstance(job.work, Standing):
            for rival in streams.rivals(job, active):
                if rival.id < job.id:
                    waits[job] = f"It waits for job {rival.id} to save its place and stop."
    return waits


def _written(seen: Observation) -> int:
    return seen.progress.checkpoints if seen.progress else 0


def _is_final(outcome: Outcome) -> bool:
    """Whether the job ends here whatever checkpoints it has."""
    return outcome.failure is not None and not outcome.failure.is_transient
