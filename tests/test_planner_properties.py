"""What holds of every plan."""

from collections import Counter
from dataclasses import replace
from itertools import combinations
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from starloom.cluster.planner import plan
from starloom.cluster.state import Cluster, in_sizes
from tests.support.clusters import carry_out, clusters, free_of, job, nodes, room_for

often = settings(max_examples=200)


@often
@given(clusters())
def test_no_node_is_overcommitted_no_job_is_partial_and_every_wait_has_a_reason(cluster):
    decided = plan(cluster)
    after = carry_out(cluster, decided, at_once=False)
    assert all(min(free.values()) >= 0 for free in free_of(cluster, after.jobs).values())
    usable = {(node.name, kind) for node in cluster.nodes for kind in node.kinds if not node.closed}
    for each in cluster.jobs:
        placement = decided.starts.get(each.id)
        assert [bool(each.placement), placement is not None, bool(decided.waits.get(each.id))].count(
            True
        ) == 1
        if placement is not None:
            assert each.min_workers <= sum(placement.values()) <= each.max_workers
            assert all((name, each.shape.kind) in usable and n > 0 for name, n in placement.items())


@often
@given(clusters())
def test_high_jobs_stay_within_their_quota_and_leave_for_no_other_job(cluster):
    decided, held = plan(cluster), Counter()
    for each in carry_out(cluster, decided, at_once=False).jobs:
        if each.priority == "high" and each.placement:
            held[each.account] += each.size
            assert decided.evictions.get(each.id, "Its node").startswith(("Its node", "It grows"))
    for (space, kind), size in held.items():
        if any(kind == rationed for _, rationed in cluster.quotas):
            assert size <= in_sizes(kind, cluster.quotas.get((space, kind), 0))


@often
@given(clusters(priorities=("high", "low"), calm=True), st.data())
def test_no_eviction_is_needless(cluster, data):
    running = [each for each in cluster.jobs if each.placement]
    high = replace(data.draw(st.sampled_from(cluster.jobs)), id=99, priority="high", placement={})
    evicted = plan(replace(cluster, jobs=[*running, high], quotas={})).evictions

    def fits_without(ids):
        return room_for(high.shape, cluster, [each for each in running if each.id not in ids]) >= high.workers

    assert fits_without(evicted) == fits_without([each.id for each in running if each.priority == "low"])
    assert not evicted or fits_without(evicted)
    assert not any(fits_without(evicted.keys() - {spared}) for spared in evicted)


@often
@given(st.lists(st.integers(1, 8), min_size=1, max_size=8), st.data())
def test_no_fewer_evictions_would_do(held, data):
    wanted = data.draw(st.integers(1, sum(held)))
    low = [job(id_, gpus, "low", a=gpus) for id_, gpus in enumerate(held, start=1)]
    count = len(plan(Cluster(nodes("a", gpus=sum(held)), [*low, job(99, wanted)])).evictions)
    assert max(map(sum, combinations(held, count - 1))) < wanted


@often
@given(clusters())
def test_plans_come_to_rest_with_no_room_left_for_a_job_that_may_borrow(cluster):
    for _ in range(40):
        before = replace(cluster, now=cluster.now + 1, grow_after=1)
        cluster = carry_out(before, decided := plan(before), at_once=True)
        if not (decided.starts or decided.evictions or any(each.is_leaving for each in before.jobs)):
            break
    else:
        raise AssertionError("Jobs go on evicting each other.")
    for each in cluster.jobs:
        if each.priority == "low" and not each.placement:
            assert room_for(each.shape, cluster, cluster.jobs) < each.min_workers


@settings(max_examples=40)
@given(
    st.sampled_from([("high", "high"), ("low", "low"), ("auto", "auto"), ("high", "auto"), ("auto", "low")]),
    st.sampled_from([{}, {("s", "gpu"): 16}]),
    st.sampled_from("st"),
    st.integers(9, 16),
    st.integers(0, 100).map(Random),
)
def test_no_stream_of_small_jobs_starves_a_large_one(priorities, quotas, rivals, gpus, chance):
    """The small ones always fill the cluster, and each runs for at most 6 rounds."""
    patience, large = 5, None
    cluster, left = Cluster(nodes("ab"), quotas=quotas, patience=patience), {}
    for now in range(30):
        arrivals = [
            job(len(left) + i, chance.choice([1, 2]), priorities[1], rivals, since=now) for i in range(6)
        ]
        if now == 5:
            arrivals.append(large := job(len(left) + 6, gpus, priorities[0], since=now))
        left |= {each.id: chance.randint(2, 6) for each in arrivals}
        for each in cluster.jobs:
            left[each.id] -= bool(each.placement)
        cluster = replace(
            cluster, now=now, jobs=[each for each in (*cluster.jobs, *arrivals) if left[each.id]]
        )
        for _ in range(2):
            cluster = carry_out(cluster, decided := plan(cluster), at_once=True)
            if large and large.id in decided.starts:
                return
    raise AssertionError("It never started.")
