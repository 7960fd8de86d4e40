"""Which jobs start, which leave, and why the rest wait. A pure function of the cluster's state.

It admits whole jobs, and never knows how long one will run.
"""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from starloom.cluster.quotas import Ledger, is_overdue
from starloom.cluster.room import Room
from starloom.cluster.state import Cluster, Demand, Placement, Plan, Shape, in_words
from starloom.cluster.victims import Victims
from starloom.spec.resources import CPU
from starloom.spec.schema import suggest


def plan(cluster: Cluster) -> Plan:
    planning = _Planning(cluster)
    planning.admit_high()
    planning.admit_low()
    planning.grow()
    planning.fill_pools()
    return planning.plan


def refusal(cluster: Cluster, job: Demand) -> str | None:
    """Why a job could not start even on an empty cluster."""
    shape, kind = job.shape, job.shape.kind
    kinds = {kind for node in cluster.nodes for kind in node.kinds}
    if kind not in kinds and (types := sorted(kinds - {CPU})) and shape.need.gpus:
        return f'No node has GPUs of type "{kind}". {suggest(kind, types)}'
    if (most := Room.at_best(cluster.nodes).total(shape)) < job.min_workers:
        return f"It needs {_workers(job.min_workers, shape)}, and the whole cluster has room for {most}."
    if job.priority == "high" and job.size > (quota := cluster.quota(job.account)):
        return (
            f'It needs {in_words(kind, job.size)}, and the quota of space "{job.space}" is '
            f'{in_words(kind, quota)}. Use priority "auto" or "low" to borrow idle ones.'
        )
    return None


class _Planning:
    def __init__(self, cluster: Cluster) -> None:
        self.plan, self._cluster = Plan(), cluster
        jobs = sorted(cluster.jobs, key=lambda job: job.id)
        self._running = [job for job in jobs if job.placement]
        if closed := {node.name: node.closed for node in cluster.nodes if node.closed}:
            for job in self._running:
                if not job.is_leaving and (node := next(filter(closed.get, job.placement), None)):
                    self.plan.evictions[job.id] = f'Its node "{node}" {closed[node]}.'
        self._staying = [
            job for job in self._running if not (job.is_leaving or job.id in self.plan.evictions)
        ]
        self._empty = Room.of(cluster.nodes)
        self._queued = [job for job in jobs if not job.placement and self._is_possible(job)]
        self._ledger = Ledger(cluster, self._running, self._queued)
        self.plan.waits |= self._ledger.waits
        #: What a job may start on now, and what is free once those that are leaving have left.
        self._soon = self._empty.without(self._staying)
        self._now = self._soon.without({*self._running}.difference(self._staying))
        self._warm = {(pool.space, pool.image): Counter(pool.placement) for pool in cluster.pools}
        self._rationed = cluster.rationed
        self._in_line: Counter[str] = Counter()

    def admit_high(self) -> None:
        """The oldest first, and those with GPUs before those that only share their nodes."""
        covered = self._ledger.covered
        high = sorted(
            (job for job in self._queued if job.id in covered), key=lambda job: not job.shape.need.gpus
        )
        queued = Counter(job.shape.kind for job in self._queued)
        pressed: set[tuple[str | None, str]] = set()
        kept_for: dict[tuple[str | None, str], int] = {}
        for job in high:
            shape, workers, rivalry = job.shape, covered[job.id], self._rivalry(job)
            if job.priority == "high" and shape.size and rivalry in kept_for:
                self.plan.waits[job.id] = f"Room is kept for job {kept_for[rivalry]}, which is older."
            elif self._take_room(job, workers, is_alone=queued[shape.kind] == 1 and job is high[-1]):
                continue
            elif rivalry in pressed or not self._press_high(job):
                self._wait(job, self._firm, "what is free or lent")
                if rivalry not in pressed and self._is_worth_keeping_room_for(job):
                    kept_for[rivalry] = job.id
                pressed.add(rivalry)

    def admit_low(self) -> None:
        """The space that has borrowed least goes next, with its oldest job that fits."""
        borrowed, promised = self._ledger.borrowed, self._cluster.promised
        queues: dict[tuple[str, str], deque[Demand]] = defaultdict(deque)
        for job in self._queued:
            if job.id in self._ledger.covered or job.priority == "high":
                continue
            if not (job.id in promised and self._borrow(job, may_promise=True)):
                queues[job.account].append(job)
        turns = [(borrowed[account], queue[0].id, account) for account, queue in queues.items()]
        heapq.heapify(turns)
        pressed = set()
        while turns:
            queue = queues[account := heapq.heappop(turns)[2]]
            while queue and not self._borrow(job := queue.popleft()):
                if account not in pressed and is_overdue(self._cluster, job):
                    pressed.add(account)
                    if self._press(job):
                        break
                self._wait(job, self._now, "what is idle")
            if queue:
                heapq.heappush(turns, (borrowed[account], queue[0].id, account))

    def grow(self) -> None:
        """When all is at rest, restart one job that would come back with more workers, at no other's cost."""
        cluster = self._cluster
        if self.plan.starts or len(self._staying) < len(self._running) or self.plan.evictions:
            return
        wanted = {job.shape.kind for job in self._queued}
        for job in self._staying:
            if job.shape.kind in wanted or job.workers == job.max_workers:
                continue
            has_quota = job.priority != "high" or self._ledger.left(job.account) >= job.shape.size
            if has_quota and self._now.total(job.shape) and cluster.now - job.since >= cluster.grow_after:
                again = replace(job, placement={}, since=cluster.now)
                trial = _Planning(
                    replace(cluster, jobs=[again if each is job else each for each in cluster.jobs])
                )
                trial.admit_high()
                trial.admit_low()
                if (
                    more := sum(trial.plan.starts.get(job.id, {}).values())
                ) > job.workers and not trial.plan.evictions:
                    self.plan.evictions[job.id] = f"It grows from {job.workers} to {more} workers."
                    return

    def fill_pools(self) -> None:
        for pool in self._cluster.pools:
            account, shape = (pool.space, pool.shape.kind), pool.shape
            placement: Counter[str] = Counter()
            held = self._warm[pool.space, pool.image]
            for _ in range(self._ledger.workers_left(account, shape.size, pool.wanted)):
                if not self._now.total(shape):
                    break
                node = next((node for node in held - placement if self._now.on(node, shape)), None)
                placement.update(one := {node: 1} if node else self._now.place(shape, 1))
                self._now.take(shape, one)
                self._ledger.spend(account, shape.size)
            self.plan.pools[pool.space, pool.image] = dict(placement)

    def _take_room(self, job: Demand, workers: int, *, is_alone: bool) -> bool:
        """What is free, and then what low jobs hold. Alone in the queue, an auto job also borrows."""
        shape, firm = job.shape, self._firm
        if (
            self._now.total(shape) < workers
            and (workers := min(workers, firm.total(shape))) < job.min_workers
        ):
            return False
        if (free := self._now.total(shape)) >= workers:
            more = min(job.max_workers, free) if is_alone and job.priority == "auto" else workers
            firm.take(shape, self._start(job, more))
        else:
            self._evict(self._victims.clear(self._soon, shape, workers), _needed_by(job))
            firm.take(shape, self._promise(job, workers))
        return True

    def _press_high(self, job: Demand) -> bool:
        """Two kinds of auto job make way though they are high, if that makes it fit.

        Those without a GPU, for one that needs their node's cores. And those that passed it when it had
        waited too long, so that nothing need stand idle for it meanwhile.
        """
        overdue = job.since + self._cluster.patience

        def yields(other: Demand) -> bool:
            has_passed = (
                other.id > job.id and other.since >= overdue and self._rivalry(other) == self._rivalry(job)
            )
            return other.priority == "auto" and (has_passed or job.shape.need.gpus > other.shape.need.gpus)

        yielding = [other for other in self._high_jobs() if yields(other)]
        if not (victims := Victims(yielding).clear(self._firm, job.shape, job.min_workers)):
            return False
        for other in victims:
            self._soon.give_back(other.shape, other.placement)
            self.plan.evictions[other.id] = _needed_by(job)
        return self._take_room(job, job.min_workers, is_alone=False)

    def _is_worth_keeping_room_for(self, job: Demand) -> bool:
        """Not if only a stream's end would make it fit."""
        endless = (other for other in self._high_jobs() if other.is_endless)
        return (
            is_overdue(self._cluster, job)
            and self._empty.without(endless).total(job.shape) >= job.min_workers
        )

    def _rivalry(self, job: Demand) -> tuple[str | None, str]:
        """High jobs wait for each other only within a space, unless no quotas keep spaces apart."""
        return job.space if job.shape.kind in self._rationed else None, job.shape.kind

    @cached_property
    def _firm(self) -> Room:
        """What high jobs leave. Built before any job starts."""
        return self._empty.without(self._high_jobs())

    def _high_jobs(self) -> list[Demand]:
        covered, evicted = self._ledger.covered, self.plan.evictions
        return [job for job in self._staying if job.id in covered and job.id not in evicted]

    @cached_property
    def _victims(self) -> Victims:
        """Of equals: low before auto, then of the space that has borrowed most, then the latest."""
        borrowed = self._ledger.borrowed
        return Victims(
            sorted(self._low_jobs(), key=lambda job: (job.priority == "low", borrowed[job.account]))
        )

    def _low_jobs(self) -> list[Demand]:
        covered, evicted = self._ledger.covered, self.plan.evictions
        return [job for job in self._staying if job.id not in covered and job.id not in evicted]

    def _is_possible(self, job: Demand) -> bool:
        if (most := self._empty.total(job.shape)) < job.min_workers:
            self.plan.waits[job.id] = (
                f"It needs {_workers(job.min_workers, job.shape)}. Beside other pods, "
                f"the nodes that are in service have room for {most}."
            )
        return most >= job.min_workers

    def _borrow(self, job: Demand, *, may_promise: bool = False) -> bool:
        if (workers := min(job.max_workers, self._now.total(job.shape))) >= job.min_workers:
            self._start(job, workers)
        elif may_promise and self._soon.total(job.shape) >= job.min_workers:
            self._promise(job, workers := job.min_workers)
        else:
            return False
        self._ledger.borrowed[job.account] += workers * job.shape.size
        return True

    def _press(self, job: Demand) -> bool:
        """A low job that has waited too long evicts others, if that makes it fit."""
        yielding = list(self._yielding_to(job))
        if self._soon.total(job.shape) + sum(other.size for other in yielding) / job.shape.size < job.workers:
            return False
        victims = Victims(reversed(yielding)).clear(self._soon, job.shape, job.min_workers)
        self._evict(victims, f'It is the turn of job {job.id} of space "{job.space}" to borrow.')
        return self._borrow(job, may_promise=True)

    def _yielding_to(self, job: Demand) -> Iterator[Demand]:
        """The smaller jobs that passed it, and what other spaces have borrowed beyond its own."""
        borrowed, size = self._ledger.borrowed.copy(), job.size
        share = borrowed[job.account] + size
        for other in reversed(self._low_jobs()):
            has_passed = other.id > job.id and other.since >= job.since and other.size < size
            if other.shape.kind == job.shape.kind and (
                has_passed or borrowed[other.account] - other.size >= share
            ):
                borrowed[other.account] -= other.size
                yield other

    def _start(self, job: Demand, workers: int) -> Placement:
        placement = self._take_warm(job, workers) or self._now.place(job.shape, workers)
        self._now.take(job.shape, placement)
        self._soon.take(job.shape, placement)
        self.plan.starts[job.id] = placement
        return placement

    def _take_warm(self, job: Demand, workers: int) -> Placement | None:
        if not (job.image and (warm := self._warm.get((job.space, job.image)))):
            return None
        nodes = [
            node
            for node, count in warm.most_common()
            for _ in range(min(count, self._now.on(node, job.shape)))
        ]
        if len(nodes) < workers:
            return None
        warm.subtract(nodes[:workers])
        return dict(Counter(nodes[:workers]))

    def _promise(self, job: Demand, workers: int) -> Placement:
        placement = self._soon.place(job.shape, workers)
        self._soon.take(job.shape, placement)
        self._now.limit_to(self._soon, placement)
        self.plan.promised.add(job.id)
        self.plan.waits[job.id] = "It starts when other jobs have saved their place and left."
        return placement

    def _evict(self, victims: list[Demand], why: str) -> None:
        for job in victims:
            self.plan.evictions[job.id] = why
            self._ledger.borrowed[job.account] -= job.size

    def _wait(self, job: Demand, room: Room, state: str) -> None:
        kind, free = job.shape.kind, room.total(job.shape) * job.shape.size
        self._in_line[kind] += 1
        self.plan.waits[job.id] = (
            f"It needs {in_words(kind, job.size)}, and {state} has room for "
            f"{in_words(kind, free)}. It is number {self._in_line[kind]} in the queue."
        )


def _needed_by(job: Demand) -> str:
    return f'Job {job.id} of space "{job.space}" needs its room, within its quota.'


def _workers(count: int, shape: Shape) -> str:
    need = shape.need
    parts = {
        in_words(shape.kind, need.gpus): need.gpus,
        in_words(CPU, need.millicores): need.millicores,
        f"{need.memory / 2**30:.3g} GiB": need.memory,
        "an RDMA device": need.rdma,
    }
    each = ", ".join(words for words, amount in parts.items() if amount)
    return f"{count} worker{'s' * (count != 1)}" + (f" (each with {each})" if each else "")
