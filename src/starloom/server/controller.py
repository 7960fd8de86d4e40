"""The loop that moves jobs from state to state.

It keeps nothing that matters in memory: each pass reads the catalog and the backend afresh, so a
new server takes over wherever the last one stopped.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, partial

from sqlalchemy.orm import Session

from starloom.errors import StarloomError
from starloom.server import intervals, jobs, mounts, streams
from starloom.server.attempts import Attempts
from starloom.server.catalog import Catalog
from starloom.server.databases import StandbyError
from starloom.server.releases import Announcer
from starloom.server.scheduling import Scheduler
from starloom.server.tables import Job, now
from starloom.spec.work import Failure, Standing

log = logging.getLogger(__name__)

#: Starting and tending a job wait for its store and for Kubernetes.
_JOBS_AT_ONCE = 64
#: A job whose store takes longer than this is left to its thread, and holds up no other.
_TEND_SECONDS = 2.0


class Controller:
    def __init__(self, catalog: Catalog, scheduler: Scheduler) -> None:
        self._catalog, self._scheduler = catalog, scheduler
        self._attempts, self._announcer = Attempts(catalog, scheduler.backend), Announcer(catalog)
        self._threads = ThreadPoolExecutor(_JOBS_AT_ONCE, "job")
        self._tending: dict[int, Future[bool]] = {}
        #: While set, nothing starts, and running jobs save their place and go back to the queue.
        self.draining = False

    def tick(self) -> int:
        """One pass. Gives how many jobs the server has to stay up for."""
        with self._catalog.transaction() as session:
            objection_to = cache(partial(mounts.objection, session))
            for job in jobs.active(session):
                if job.deadline and now() > job.deadline:
                    jobs.stop(job, Failure(cause="timeout", message="It ran out of time."))
                if objection := objection_to(job.user, job.space, tuple(job.datasets)):
                    jobs.stop(job, Failure(cause="cancel", message=objection))
        tended = self.tend()
        return len(tended) if self.draining else self._admit()

    def tend(self) -> dict[int, bool]:
        """The cheap part of a pass, for the jobs that have workers. Gives whether each one's have ended."""
        self._tending = {job_id: work for job_id, work in self._tending.items() if not work.done()}
        with self._catalog.transaction() as session:
            started = {job.id: job for job in jobs.started(session)}
        fresh = {
            job_id: self._begin(job_id, partial(self._attempts.tend, job, is_draining=self.draining))
            for job_id, job in started.items()
            if job_id not in self._tending
        }
        self._tending |= fresh
        done, _ = wait(fresh.values(), _TEND_SECONDS)
        self._announcer.write_pending()
        return {job_id: fresh.get(job_id) in done and fresh[job_id].result() for job_id in started}

    def _admit(self) -> int:
        with self._catalog.transaction() as session:
            active = jobs.active(session)
            waits = _hold_back(session, active) | self._paused(active)
            for job in waits:
                job.ready = None
            decided = self._scheduler.decide(
                session, [job for job in active if job.is_active and job not in waits]
            )
            for job in active:
                if reason := waits.get(job) or decided.waits.get(job.id):
                    job.waiting_for = reason
                if job.id in decided.evictions:
                    job.attempts[-1].eviction = decided.evictions[job.id]
        starts = [
            self._begin(id_, partial(self._attempts.start, id_, at)) for id_, at in decided.starts.items()
        ]
        wait(starts)  # the next plan must know of them all
        with self._catalog.transaction() as session:
            underway = {job.attempts[-1].name for job in jobs.started(session)}
        try:
            self._scheduler.backend.tidy(underway, decided.pools)
        except StarloomError as error:
            log.warning("The cluster could not be tidied: %s", error)
        return len(active)

    def _paused(self, active: list[Job]) -> dict[Job, str]:
        pauses = {job: pause for job in active if (pause := self._attempts.paused.get(job.id))}
        return {job: why for job, (until, why) in pauses.items() if time.monotonic() < until}

    def _begin(self, job_id: int, act: Callable[[], bool | None]) -> Future[bool]:
        def guarded() -> bool:
            try:
                return bool(act())
            except StandbyError:
                pass
            except Exception:
                log.exception("Job %d could not be seen to.", job_id)
            return False

        return self._threads.submit(guarded)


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
