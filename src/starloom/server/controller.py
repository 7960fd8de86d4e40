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

from sqlalchemy.orm import Session

from starloom.cluster.backend import Backend, Observation
from starloom.cluster.planner import plan
from starloom.errors import DamagedError, StarloomError, UnavailableError
from starloom.server import jobs, mounts, retention, snapshots, versions
from starloom.server.catalog import Catalog
from starloom.server.people import Caller
from starloom.server.tables import Attempt, CheckpointRow, Job, now
from starloom.spec import locations
from starloom.spec.access import Credentials
from starloom.spec.manifest import manifest_path
from starloom.spec.snapshot import Snapshot
from starloom.spec.work import Failure, Outcome, Stage, Train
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

    def tick(self) -> int:
        """One pass. Gives how many jobs the server has to stay up for."""
        with self.catalog.transaction() as session:
            for job in jobs.active(session):
                if job.deadline and now() > job.deadline:
                    jobs.stop(job, Failure(cause="timeout", message="It ran out of time."))
                if objection := mounts.objection(session, job):
                    jobs.stop(job, Failure(cause="cancel", message=objection))
            started = [job.id for job in jobs.active(session) if job.state != "queued"]
        for job_id in started:
            try:
                self._tend(job_id)
            except Exception:
                log.exception("Job %d could not be tended.", job_id)
        return len(started) if self.draining else self._admit()

    def _admit(self) -> int:
        with self.catalog.transaction() as session:
            active = {job.id: job for job in jobs.active(session)}
            queued = [id_ for id_, job in active.items() if job.state == "queued"]
            decided = plan(self.backend.capacity(), [id_ for id_ in active if id_ not in queued], queued)
            for job_id, reason in decided.waits.items():
                active[job_id].waiting_for = reason
        for job_id in decided.starts:
            self._start(job_id)
        return len(active)

    def _start(self, job_id: int) -> None:
        try:
            credentials, refusal = self._credentials(job_id), None
        except StarloomError as error:
            refusal = error
        # The attempt is recorded first, so that no worker ever runs without the catalog knowing.
        with self.catalog.transaction() as session:
            job = jobs.find(session, job_id)
            if job.state != "queued":
                return
            if refusal:
                cause: Literal["crash", "input"] = (
                    "crash" if isinstance(refusal, UnavailableError) else "input"
                )
                job.failure = Failure(cause=cause, message=str(refusal))
                jobs.end(job, "failed")
                return
            attempt = Attempt(job_id=job.id, number=len(job.attempts) + 1)
            job.attempts.append(attempt)
            job.state, job.waiting_for = "starting", None
            purpose = f"for attempt {attempt.number} of job {job.id} in space {job.space}"
            mounts.record(session, Caller.named(session, job.user), job.datasets, purpose)
            name, assignment = attempt.name, jobs.assignment(session, job, attempt.number)
        self.backend.start(name, assignment, credentials)

    def _credentials(self, job_id: int) -> Credentials:
        """With new links, for which the grants are checked again."""
        self._renew_at[job_id] = now() + mounts.LINK_LIFETIME / 6
        with self.catalog.transaction() as session:
            job = jobs.find(session, job_id)
            credentials = jobs.credentials(self.catalog, job)
            targets = mounts.resolve(session, job.user, jobs.pinned(session, job).values())
        return credentials.model_copy(update={"links": mounts.sign(self.catalog, targets)})

    def _renew_links(self, job_id: int, name: str) -> None:
        if job_id in self._renew_at and now() < self._renew_at[job_id]:
            return
        try:
            if (credentials := self._credentials(job_id)).links:
                self.backend.renew(name, credentials)
        except StarloomError as error:
            log.warning("The links of job %d were not renewed: %s", job_id, error)

    def _tend(self, job_id: int) -> None:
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
        if isinstance(job.work, Train) and (outcome or _written(seen) > attempt.manifests):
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
        with self.catalog.transaction() as session:
            job = jobs.find(session, job_id)
            if outcome:
                self._silent_since.pop(job_id, None)
                self._conclude(session, job, outcome, _written(seen))
            elif seen.progress:
                job.state = "running"

    def _accept_manifests(self, job: Job, attempt: Attempt, folder: str) -> None:
        store = self.catalog.open_store(job.store)
        for number in count(attempt.manifests + 1):
            row = CheckpointRow(path=manifest_path(attempt.number, number), sha256="")
            try:
                found = find_manifest(store, locations.join(folder, row.path))
                if found is None:
                    return
                ref, manifest = found
                row.sha256, row.best_path = ref.sha256, ref.best(manifest.position).path
            except DamagedError as error:
                log.warning("Job %d: %s", job.id, error)
                row.expired = now()
            with self.catalog.transaction() as session:
                current = jobs.find(session, job.id)
                current.attempts[-1].manifests = number
                current.checkpoints.append(row)
                retention.expire(current)

    def _conclude(self, session: Session, job: Job, outcome: Outcome, written: int) -> None:
        attempt, result, failure = job.attempts[-1], outcome.result, outcome.failure
        if isinstance(job.work, Train):
            # Workers may have left parts of two more checkpoints than they said they had committed.
            for number in range(attempt.manifests + 1, max(attempt.manifests, written) + 3):
                job.checkpoints.append(
                    CheckpointRow(path=manifest_path(attempt.number, number), sha256="", expired=now())
                )
            accepted = [job.ref(row.path, row.sha256) for row in job.checkpoints if not row.expired]
            if result and result.checkpoint not in accepted:
                failure = Failure(
                    cause="crash", message="The last checkpoint is not in the store as it was written."
                )
        attempt.ended, attempt.failure = now(), failure
        if job.failure:
            jobs.end(job, "cancelled")
        elif failure is None:
            if isinstance(job.work, Stage) and result and isinstance(result.snapshot, Snapshot):
                staged = snapshots.add(session, job.space, job.user, result.snapshot.files, job.datasets)
                result = result.model_copy(update={"snapshot": staged})
            job.result = result
            if isinstance(job.work, Train) and result and result.checkpoint:
                versions.create(session, job, job.work, result.checkpoint)
            jobs.end(job, "succeeded")
        elif failure.cause == "stopped" or (
            failure.cause == "crash" and _crashes(job) <= job.resources.restarts
        ):
            job.state = "queued"
        else:
            job.failure = failure
            jobs.end(job, "failed")
        log.info("Job %d is %s after attempt %d.", job.id, job.state, attempt.number)


def _written(seen: Observation) -> int:
    return seen.progress.checkpoints if seen.progress else 0


def _is_final(outcome: Outcome) -> bool:
    """Whether the job ends here whatever checkpoints it has."""
    return outcome.failure is not None and not outcome.failure.is_transient


def _crashes(job: Job) -> int:
    """How often it has crashed since it last made a checkpoint."""
    crashes = 0
    for attempt in reversed(job.attempts):
        crashes += attempt.failure is not None and attempt.failure.cause == "crash"
        if attempt.manifests:
            break
    return crashes
