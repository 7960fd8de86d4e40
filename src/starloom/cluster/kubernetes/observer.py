"""Following one attempt, by its pods' states and by what they report through the store."""

import time
from contextlib import suppress

from starloom.cluster.backend import Cursor, Handle, Observation
from starloom.cluster.blame import STOPPED, judge
from starloom.cluster.kubernetes import objects
from starloom.cluster.kubernetes.api import Api, Object
from starloom.cluster.kubernetes.mirror import Mirror
from starloom.cluster.kubernetes.pods import Pod, seconds_of
from starloom.cluster.kubernetes.profile import SiteProfile
from starloom.errors import DamagedError, StarloomError
from starloom.spec.pods import Report
from starloom.spec.work import Ending, Failure, Outcome, Progress

#: Each look costs a request for each pod, so an attempt with many is looked at less often.
_LOOK_SECONDS, _LOOK_SECONDS_A_POD = 0.2, 0.05
#: Once one pod has ended, how long the others get to say what they saw.
_SETTLE_SECONDS = 5.0
#: How long the store may be silent about pods that have ended.
_STORE_SECONDS = 600.0
#: A warm pod may still be at its imports.
_FIRST_REPORT_SECONDS = 300.0
_PAGES_AT_ONCE = 20

_VANISHED = Failure(cause="crash", message="Its pods were deleted, or never created.")


class Observer:
    def __init__(self, api: Api, site: SiteProfile, mirror: Mirror, attempt: Handle) -> None:
        self._api, self._site, self._mirror, self._attempt = api, site, mirror, attempt
        self._namespace, self._name = site.namespace_of(attempt.space), objects.name_of(attempt.name)
        self.is_stopping = self.was_started_here = False
        self.reports: dict[int, Report] = {}
        self._next_look = 0.0
        self._first_ending: float | None = None
        self._store_answered = time.monotonic()
        self._running: dict[str, float] = {}
        self._removed: dict[int, int] = {}

    def pods(self) -> dict[int, Pod]:
        """Kueue may have a Job's pods made again. Only the first run counts, and the second refuses to."""
        newest_first = sorted(self._mirror.pods.group(self._attempt.name), key=lambda pod: -pod.created)
        return {pod.index: pod for pod in newest_first}

    def observe(self, cursor: Cursor) -> Observation | None:
        now, count = time.monotonic(), self._attempt.layout.pods
        if now < self._next_look:
            return None
        self._next_look = now + _LOOK_SECONDS + _LOOK_SECONDS_A_POD * count
        # Pods are seen before reports are read, so that one which has ended has said all.
        pods, is_current = self.pods(), not self._mirror.trouble
        job = next(iter(self._mirror.jobs.group(self._attempt.name)), None)
        log: list[str] = []
        try:
            log, cursor = self._read(cursor)
            self._store_answered = now
        except StarloomError as error:
            if (
                not (self.is_stopping or isinstance(error, DamagedError))
                and now - self._store_answered < _STORE_SECONDS
            ):
                return Observation(self._progress(), cursor=cursor, delay=str(error))
            is_read = True
        else:
            is_read = all(cursor.get(str(index), 0) >= report.pages for index, report in self.reports.items())
        endings = [
            self._endings_of(index, pods.get(index), job, is_current=is_current) for index in range(count)
        ]
        outcome, known = None, [ending for of_pod in endings if of_pod for ending in of_pod]
        if any(None not in endings or not ending.awaits_others for ending in known):
            self._first_ending = self._first_ending or now
            if is_read and (None not in endings or now - self._first_ending > _SETTLE_SECONDS):
                outcome = self._blame(judge(known), job)
        delay = None if outcome or len(self.reports) == count else self._delay(pods, job)
        return Observation(self._progress(), outcome, log, cursor, delay)

    def _progress(self) -> Progress | None:
        return self.reports[0].progress if 0 in self.reports else None

    def _read(self, cursor: Cursor) -> tuple[list[str], Cursor]:
        channel, lines, after = self._attempt.channel, list[str](), dict(cursor)
        for index in range(self._attempt.layout.pods):
            if (report := channel.report(index).read()) is None:
                continue
            self.reports[index], read = report, cursor.get(str(index), 0)
            # The catalog has these.
            for number in range(self._removed.get(index, read), read):
                channel.page(index, number).remove()
            self._removed[index] = read
            for number in range(read, min(report.pages, read + _PAGES_AT_ONCE)):
                lines += channel.page(index, number).read() or []
                after[str(index)] = number + 1
        return lines, after

    def _endings_of(
        self, index: int, pod: Pod | None, job: Object | None, *, is_current: bool
    ) -> list[Ending] | None:
        """None while it goes on."""
        report = self.reports.get(index)
        if report and report.endings is not None:
            disruption = pod and pod.disruption()
            return [_ending(disruption), *report.endings] if disruption else report.endings
        if not is_current:
            return None
        if pod is None:
            failure = self._why_absent(job, has_reported=bool(report))
        elif self._mirror.is_lost(pod.node):
            failure = pod.lost()
        elif pod.has_ended:
            failure = pod.disruption() or pod.silence(has_reported=bool(report))
        else:
            failure = None if report else self._why_stuck(pod)
        return [_ending(failure)] if failure else None

    def _why_stuck(self, pod: Pod) -> Failure | None:
        if pod.is_held and not (self.was_started_here or self.is_stopping):
            return Failure(cause="stopped", message="Its server went away while starting it.")
        now = time.monotonic()
        if pod.is_running and now - self._running.setdefault(pod.name, now) > _FIRST_REPORT_SECONDS:
            return Failure(cause="crash", message=f"Pod {pod.name} runs, and has said nothing.")
        return pod.stuck(time.time(), self._site)

    def _why_absent(self, job: Object | None, *, has_reported: bool) -> Failure | None:
        if self.is_stopping:
            return STOPPED
        if job is None or has_reported or job.get("failed"):
            return _VANISHED
        started = job.get("startTime")
        if started and not job["suspend"] and time.time() - seconds_of(started) > self._site.start_timeout:
            return Failure(cause="crash", message=f"Its pods were not created in time. {self._last_event()}")
        return None

    def _blame(self, outcome: Outcome, job: Object | None) -> Outcome:
        was_sent_back = job and job["suspend"] and not self.is_stopping
        if was_sent_back and outcome.failure and outcome.failure.cause in ("stopped", "crash"):
            return Outcome(failure=Failure(cause="preempted", message="Kueue took its place back."))
        return outcome

    def _delay(self, pods: dict[int, Pod], job: Object | None) -> str | None:
        if job and job["suspend"]:
            return f'It waits for Kueue to admit it from the queue "{self._site.kueue_queue}".'
        if job and len(pods) < self._attempt.layout.pods:
            return f"Its pods have not been created yet. {self._last_event()}".strip()
        return self._mirror.trouble or next((pod.delay for pod in pods.values() if pod.delay), None)

    def _last_event(self) -> str:
        """Only an event says why a Job's pods are refused."""
        selector = f"involvedObject.name={self._name},reason=FailedCreate"
        with suppress(StarloomError, IndexError):
            events = self._api.call("GET", "events", self._namespace, fieldSelector=selector)["items"]
            return str(events[-1]["message"])
        return ""


def _ending(failure: Failure) -> Ending:
    """What Kubernetes says comes before what the workers made of it."""
    return Ending(outcome=Outcome(failure=failure), at=0, is_silent=True)
