"""Which jobs their space's quota covers. Those are high, and the rest borrow or wait."""

from collections import Counter
from collections.abc import Sequence

from starloom.cluster.state import Cluster, Demand, in_words


class Ledger:
    def __init__(self, cluster: Cluster, running: Sequence[Demand], queued: Sequence[Demand]) -> None:
        """Both lists have the oldest job first."""
        self._cluster = cluster
        self._left: dict[tuple[str, str], float] = {}
        self._kept_for: dict[tuple[str, str], int] = {}
        #: For each high job, how many workers the quota covers.
        self.covered: dict[int, int] = {}
        #: Why each job that will not borrow must wait.
        self.waits: dict[int, str] = {}
        #: What each space's running low jobs hold.
        self.borrowed: Counter[tuple[str, str]] = Counter()

        for job in running:
            if job.priority == "high":
                self._charge(job, job.workers)
        for job in queued:
            if job.priority == "high":
                self._cover_or_hold(job)
        for job in self._in_turn([job for job in (*running, *queued) if job.priority != "high"]):
            if not self._cover(job) and job.placement and not job.is_leaving:
                self.borrowed[job.account] += job.size

    def left(self, account: tuple[str, str]) -> float:
        if account not in self._left:
            self._left[account] = self._cluster.quota(account)
        return self._left[account]

    def workers_left(self, account: tuple[str, str], size: int, most: int) -> int:
        return int(max(0, min(most, self.left(account) / size))) if size else most

    def spend(self, account: tuple[str, str], size: int) -> None:
        self._left[account] = self.left(account) - size

    def _in_turn(self, jobs: list[Demand]) -> list[Demand]:
        """Small jobs get the quota first, so that none is held up. But none passes one that has waited long.

        Starting a job does not change the order, so two never take turns at evicting each other.
        """
        now, by_age_until = self._cluster.now, Counter[tuple[str, str]]()
        for job in jobs:
            if job.waited + (0 if job.placement else now - job.since) >= self._cluster.patience:
                by_age_until[job.account] = max(by_age_until[job.account], job.id)

        def turn(job: Demand) -> tuple[int, int]:
            return 0 if job.id <= by_age_until[job.account] else job.max_workers * job.shape.size, job.id

        return sorted(jobs, key=turn)

    def _cover(self, job: Demand) -> bool:
        if job.priority == "low" or job.size > max(0, self.left(job.account)):
            return False
        most = (
            job.workers if job.placement else self.workers_left(job.account, job.shape.size, job.max_workers)
        )
        self._charge(job, most)
        return True

    def _charge(self, job: Demand, workers: int) -> None:
        self.covered[job.id] = workers
        self.spend(job.account, workers * job.shape.size)

    def _cover_or_hold(self, job: Demand) -> None:
        if older := self._kept_for.get(job.account):
            self.waits[job.id] = f'The quota of space "{job.space}" is kept for job {older}, which is older.'
        elif not self._cover(job):
            kind, left = job.shape.kind, max(0, self.left(job.account))
            self.waits[job.id] = (
                f'It needs {in_words(kind, job.size)}, and space "{job.space}" has {in_words(kind, left)} '
                'of its quota left. Use priority "auto" or "low" to borrow idle ones.'
            )
            if is_overdue(self._cluster, job) and job.size <= self._cluster.quota(job.account):
                self._kept_for[job.account] = job.id


def is_overdue(cluster: Cluster, job: Demand) -> bool:
    return cluster.now - job.since >= cluster.patience
