"""Starting one attempt, and tending it until it has ended."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count

from sqlalchemy.orm import Session

from starloom.cluster.backend import Backend, Handle, Observation
from starloom.cluster.channel import Channel
from starloom.cluster.state import Placement
from starloom.errors import DamagedError, StarloomError, UnavailableError
from starloom.server import assignments, checkpoints, endings, jobs, logs, mounts, retention, streams
from starloom.server.catalog import Catalog
from starloom.server.events import EventReader
from starloom.server.people import Caller
from starloom.server.tables import Attempt, Job, now
from starloom.spec import locations
from starloom.spec.access import Credentials
from starloom.spec.manifest import manifest_path
from starloom.spec.work import Checkpointed, Failure, Outcome, Progress, TrainStream
from starloom.storage.checkpoints import find_manifest

log = logging.getLogger(__name__)

#: How long an ended attempt waits for its store to say which checkpoints it left.
_STORE_PATIENCE_SECONDS = 600
#: How long a job waits for each time that its backend could not start it.
_PAUSE_SECONDS = 20


@dataclass
class Attempts:
    """Calls about different jobs may overlap."""

    catalog: Catalog
    backend: Backend
    #: Until when, and why, each job is not started again.
    paused: dict[int, tuple[float, str]] = field(default_factory=dict)
    _silent_since: dict[int, float] = field(default_factory=dict)
    #: When each running job's links are next renewed. A new server renews them at once.
    _renew_at: dict[int, datetime] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._events = EventReader(self.catalog)

    def start(self, job_id: int, placement: Placement) -> None:
        self.paused.pop(job_id, None)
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
                layout = self.backend.lay_out(assignment.resources, placement)
                job.attempts.append(
                    Attempt(job_id=job.id, number=assignment.attempt, reads=reads, layout=layout)
                )
                job.state, job.waiting_for, handle = "starting", None, self._handle(job)
                job.waited, job.ready = job.waited + (now() - (job.ready or now())).total_seconds(), None
                purpose = f"for attempt {assignment.attempt} of job {job.id} in space {job.space}"
                mounts.record(session, Caller.named(session, job.user), job.datasets, purpose)
        except StarloomError as error:
            with self.catalog.transaction() as session:
                if (job := jobs.find(session, job_id)).state == "queued":
                    jobs.fail(job, _failure_of(error))
            return
        resources = assignment.resources.model_copy(update={"workers": layout.workers, "min_workers": None})
        try:
            self.backend.start(handle, assignment.model_copy(update={"resources": resources}), credentials)
        except StarloomError as error:
            with self.catalog.transaction() as session:
                endings.conclude(
                    session, job := jobs.find(session, job_id), Outcome(failure=_failure_of(error)), 0
                )
                if job.is_active:
                    until = time.monotonic() + _PAUSE_SECONDS * endings.mishaps(job)
                    self.paused[job_id] = until, f"It could not be started, and will be soon again. {error}"
            self._release(handle)

    def tend(self, job: Job, *, is_draining: bool) -> bool:
        """Gives whether it has ended. Without news, it leaves the catalog alone."""
        job_id, attempt, handle = job.id, job.attempts[-1], self._handle(job)
        if job.failure or attempt.eviction or is_draining:
            self.backend.stop(handle)
        # Observed before the manifests are read, so that an ended attempt's are all seen.
        if (seen := self.backend.observe(handle, attempt.log_cursor)) is None:
            return False
        outcome, written = seen.outcome, _written(seen.progress or attempt.progress)
        if not (outcome or job.failure):
            self._renew_links(job_id, handle)
        if isinstance(job.work, Checkpointed) and (outcome or written > attempt.manifests):
            outcome = self._catch_up(job, attempt, handle, outcome)
        elif outcome:
            with suppress(StarloomError):  # it has no version to wait for
                self._events.finish(job)
        if not outcome and job.state == "running":
            self._events.follow(job)
        is_delay_new = job.state == "starting" and seen.delay != job.waiting_for
        if not (outcome or seen.log or is_delay_new or seen.progress not in (None, attempt.progress)):
            return False
        with self.catalog.transaction() as session:
            job = jobs.find(session, job_id)
            _record(session, job, seen)
            if outcome:
                endings.conclude(session, job, outcome, written)
                log.info("Job %d is %s after attempt %d.", job.id, job.state, attempt.number)
        if outcome:
            self._silent_since.pop(job_id, None)
            self._renew_at.pop(job_id, None)
            self._release(handle)
        return outcome is not None

    def _handle(self, job: Job) -> Handle:
        attempt = job.attempts[-1]
        folder = locations.join(job.folder, f"channel-{attempt.number}")
        channel = Channel(self.catalog.open_store(job.store), folder, self.catalog.key_for(attempt.name))
        return Handle(attempt.name, job.space, attempt.layout, channel)

    def _release(self, handle: Handle) -> None:
        try:
            self.backend.release(handle)
        except StarloomError as error:
            log.warning("Attempt %s has left something behind: %s", handle.name, error)

    def _credentials(self, job_id: int) -> Credentials:
        """With new links, for which the grants are checked again."""
        self._renew_at[job_id] = now() + mounts.LINK_LIFETIME / 6
        with self.catalog.transaction() as session:
            job = jobs.find(session, job_id)
            credentials = assignments.credentials(session, self.catalog, job)
            targets = mounts.resolve(session, job.user, assignments.pinned(session, job).values())
        return credentials.model_copy(update={"links": mounts.sign(self.catalog, targets)})

    def _renew_links(self, job_id: int, handle: Handle) -> None:
        if job_id in self._renew_at and now() < self._renew_at[job_id]:
            return
        try:
            if (credentials := self._credentials(job_id)).links:
                self.backend.renew(handle, credentials)
        except StarloomError as error:
            log.warning("The links of job %d were not renewed: %s", job_id, error)

    def _catch_up(
        self, job: Job, attempt: Attempt, handle: Handle, outcome: Outcome | None
    ) -> Outcome | None:
        """Accept new manifests. An attempt ends only once the store has given them, and its last events."""
        try:
            self._accept_manifests(job, attempt, handle)
            if outcome:
                self._events.finish(job)
        except StarloomError as error:
            log.warning("Job %d: %s", job.id, error)
            waited = time.monotonic() - self._silent_since.setdefault(job.id, time.monotonic())
            if outcome and (waited > _STORE_PATIENCE_SECONDS or job.failure or _is_final(outcome)):
                return Outcome(failure=outcome.failure or Failure(cause="crash", message=str(error)))
            return None
        self._silent_since.pop(job.id, None)
        return outcome

    def _accept_manifests(self, job: Job, attempt: Attempt, handle: Handle) -> None:
        store = self.catalog.open_store(job.store)
        for number in count(attempt.manifests + 1):
            path = manifest_path(attempt.number, number)
            try:
                if (found := find_manifest(store, locations.join(job.folder, path))) is None:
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
                    self.backend.stop(handle)


def _record(session: Session, job: Job, seen: Observation) -> None:
    attempt = job.attempts[-1]
    if seen.log:
        logs.append(session, attempt, seen.log)
        attempt.log_cursor = dict(seen.cursor)
    if job.state == "starting":
        job.state, job.waiting_for = ("running", None) if seen.progress else ("starting", seen.delay)
    if seen.progress:
        attempt.progress = seen.progress
        if seen.progress.model:
            attempt.reads = []  # a predictor has loaded its model


def _written(progress: Progress | None) -> int:
    return progress.checkpoints if progress else 0


def _failure_of(error: StarloomError) -> Failure:
    return Failure(cause="crash" if isinstance(error, UnavailableError) else "input", message=str(error))


def _is_final(outcome: Outcome) -> bool:
    """Whether the job ends here whatever checkpoints it has."""
    return outcome.failure is not None and not outcome.failure.is_transient
