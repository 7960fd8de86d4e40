"""The planner's rules, one case each."""

from dataclasses import replace

import pytest

from starloom.cluster.planner import plan, refusal
from starloom.cluster.state import Amounts, Cluster, Node, Pool, Shape
from tests.support.clusters import carry_out, job, nodes

LATE = Cluster.patience + 1
CORE = Shape("cpu", Amounts(millicores=1000))


GPU_AND_CORES = Shape("gpu", Amounts(1, 4000))
BOTH = Node("a", Amounts(8, 32_000), frozenset(["cpu", "gpu"]))


def running_at_rest(cluster):
    for _ in range(20):
        cluster = carry_out(cluster, decided := plan(cluster), at_once=True)
    assert (decided.starts, decided.evictions) == ({}, {})
    return {each.id: each.workers for each in cluster.jobs if each.placement}


def quotas(**by_space):
    return {(space, "gpu"): amount for space, amount in by_space.items()}


@pytest.mark.parametrize(
    ("running", "gpus", "placement"),
    [
        pytest.param({"b": 4, "c": 6}, 2, {"c": 2}, id="the fullest machine that holds it"),
        pytest.param({"a": 6, "b": 6, "c": 8}, 4, {"d": 4}, id="one machine before two that are half full"),
        pytest.param({"a": 1}, 16, {"c": 8, "d": 8}, id="one switch"),
        pytest.param({"a": 2, "b": 3, "c": 8, "d": 8}, 8, {"a": 4, "b": 4}, id="equal shares"),
        pytest.param({"a": 8, "b": 8, "c": 5, "d": 3}, 8, {"c": 3, "d": 5}, id="whatever is left"),
    ],
)
def test_placement_prefers(running, gpus, placement):
    holder = job(1, sum(running.values()), **running)
    assert plan(Cluster(nodes("ab", "cd"), [holder, job(2, gpus)])).starts == {2: placement}


def test_pods_that_are_not_ours_count():
    [node] = nodes("a")
    decided = plan(Cluster([node._replace(taken=Amounts(gpus=5))], [job(1, 4), job(2, 3)]))
    assert (decided.starts, "have room for 3" in decided.waits[1]) == ({2: {"a": 3}}, True)


def test_a_job_without_gpus_keeps_off_nodes_that_have_them():
    kinds = frozenset(["cpu", "gpu"])
    found = [
        Node(name, Amounts(gpus, cores * 1000), kinds)
        for name, gpus, cores in [("a", 8, 8), ("b", 0, 4), ("c", 0, 4)]
    ]
    assert plan(Cluster(found, [job(1, 8, shape=CORE)])).starts == {1: {"b": 4, "c": 4}}


def test_a_job_without_gpus_gives_its_cores_to_one_that_has_a_quota_of_them():
    jobs = [job(1, 30, "auto", shape=CORE, a=30), job(2, 8, shape=GPU_AND_CORES)]
    assert running_at_rest(Cluster([BOTH], jobs, quotas(s=8))) == {2: 8}


def test_a_job_that_was_evicted_does_not_borrow_back_the_room_that_it_left():
    jobs = [job(1, 2, "auto", most=8, shape=GPU_AND_CORES, a=8), job(2, 2, shape=CORE)]
    assert running_at_rest(Cluster([BOTH], jobs, quotas(s=4))) == {1: 4, 2: 2}


def test_a_high_job_waits_for_its_quota_and_an_auto_job_borrows():
    jobs = [job(1, 8, space="news", a=8), job(2, 16, space="news"), job(3, 16, "auto", "news")]
    decided = plan(Cluster(nodes("abcd"), jobs, quotas(news=16)))
    assert list(decided.starts) == [3]
    assert decided.waits[2].startswith('It needs 16 GPUs, and space "news" has 8 GPUs of its quota left.')


@pytest.mark.parametrize(
    ("held", "wanted", "evicted"),
    [
        pytest.param([4, 4], 8, [], id="nobody while enough is free"),
        pytest.param([8, 4, 1, 1, 1, 1], 3, [4], id="one job before three smaller ones"),
        pytest.param([5, 4, 4, 1], 3, [1], id="only for what the free GPUs lack"),
        pytest.param([7, 5, 4], 9, [4, 5], id="the smallest pair"),
        pytest.param([8, 8], 17, [], id="nobody if that would not be enough"),
    ],
)
def test_a_high_job_evicts(held, wanted, evicted):
    low = [job(id_, gpus, "low", a=gpus) for id_, gpus in enumerate(held, start=1)]
    decided = plan(Cluster(nodes("a", gpus=16), [*low, job(99, wanted)]))
    assert sorted(held[id_ - 1] for id_ in decided.evictions) == evicted


def test_room_that_is_being_cleared_is_cleared_once_and_goes_to_nobody_else():
    jobs = [job(1, 3, "low", a=3), job(2, 3, "low", a=3, is_leaving=True), job(3, 1, "low"), job(4, 5)]
    decided = plan(Cluster(nodes("a"), jobs))
    assert (decided.starts, decided.evictions, decided.promised) == ({}, {}, {4})


def test_idle_gpus_are_shared_equally_among_spaces():
    jobs = [job(id_, 1, "low", "early" if id_ <= 20 else "late") for id_ in range(1, 41)]
    assert sorted(plan(Cluster(nodes("a"), jobs)).starts) == [1, 2, 3, 4, 21, 22, 23, 24]


def test_a_space_that_has_borrowed_everything_gives_up_half_in_time():
    jobs = [job(id_, 1, "low", "early", a=1) for id_ in range(1, 9)] + [
        job(i, 1, "low", "late") for i in range(9, 17)
    ]
    assert plan(Cluster(nodes("a"), jobs)).evictions == {}
    assert list(running_at_rest(Cluster(nodes("a"), jobs, now=LATE))) == [1, 2, 3, 4, 9, 10, 11, 12]


def test_small_jobs_pass_a_large_low_one_until_it_has_waited_long_and_then_make_way():
    jobs = [job(1, 8, "low"), job(2, 1, "low", since=5, a=1), job(3, 1, "low", since=9)]
    assert plan(Cluster(nodes("a"), jobs, now=10)).starts == {3: {"a": 1}}
    decided = plan(Cluster(nodes("a"), jobs, now=LATE))
    assert (decided.starts, list(decided.evictions), decided.promised) == ({}, [2], {1})


def test_room_is_kept_for_a_large_high_job_and_lent_meanwhile():
    jobs = [job(1, 1, a=1), job(2, 8), job(3, 1, since=LATE), job(4, 1, "low", since=LATE)]
    decided = plan(Cluster(nodes("a"), jobs, now=LATE))
    assert (list(decided.starts), decided.waits[3]) == ([4], "Room is kept for job 2, which is older.")


def test_auto_jobs_pass_a_large_high_one_for_as_long_as_it_cannot_start_and_then_make_way():
    large, late = job(2, 8), job(3, 1, "auto", since=LATE)
    assert running_at_rest(Cluster(nodes("a"), [job(1, 1, a=1), large, late], now=LATE)) == {1: 1, 3: 1}
    assert running_at_rest(Cluster(nodes("a"), [large, replace(late, placement={"a": 1})], now=LATE)) == {
        2: 8
    }


@pytest.mark.parametrize(("is_endless", "given"), [(True, {}), (False, quotas(s=16, other=1))])
def test_no_room_is_kept_behind_a_stream_or_out_of_another_spaces_quota(is_endless, given):
    jobs = [job(1, 1, is_endless=is_endless, a=1), job(2, 8), job(3, 1, space="other", since=LATE)]
    assert list(plan(Cluster(nodes("a"), jobs, given, now=LATE)).starts) == [3]


@pytest.mark.parametrize(("waited", "evicted"), [(0, [1]), (LATE, [])])
def test_a_spaces_small_auto_job_takes_the_quota_from_a_large_one_that_has_not_waited_long(waited, evicted):
    jobs = [job(1, 8, "auto", a=8, waited=waited), job(2, 1, "auto")]
    assert list(plan(Cluster(nodes("a"), jobs, quotas(s=8))).evictions) == evicted


def test_a_backlog_that_has_waited_long_evicts_no_older_job():
    jobs = [job(1, 8, "auto", a=8), job(2, 8, "auto")]
    assert plan(Cluster(nodes("a"), jobs, quotas(s=8), now=LATE)).evictions == {}


def test_jobs_leave_a_closed_node_and_none_starts_there():
    a, b = nodes("ab")
    jobs = [job(1, 2, a=1, b=1), job(2, 1, b=1), job(3, 7)]
    decided = plan(Cluster([a._replace(closed="is cordoned"), b], jobs))
    assert (decided.evictions, decided.starts) == ({1: 'Its node "a" is cordoned.'}, {})


def test_a_job_with_a_range_shrinks_and_grows_back_once_it_has_run_a_while():
    cluster, sizes = Cluster(nodes("a"), [job(1, 2, "low", most=8, a=8), job(2, 5)]), []
    for now in (0, 0, 1, Cluster.grow_after, Cluster.grow_after):
        cluster = replace(cluster, now=now, jobs=cluster.jobs[: 1 if now else 2])
        cluster = carry_out(cluster, plan(cluster), at_once=True)
        sizes.append(sum(cluster.jobs[0].placement.values()))
    assert sizes == [0, 3, 3, 0, 8]


def test_a_job_is_not_restarted_only_to_come_back_the_same():
    """It would not borrow beyond its quota while a job without GPUs waits for the same node."""
    jobs = [job(1, 2, "auto", most=8, a=4), job(2, 30, shape=CORE, a=30), job(3, 30, shape=CORE)]
    assert plan(Cluster([BOTH], jobs, quotas(s=4), now=Cluster.grow_after)).evictions == {}


def test_warm_workers_take_what_jobs_leave_of_the_quota_and_a_job_goes_where_they_are():
    found = [
        Node(name, Amounts(millicores=cores * 1000), frozenset(["cpu"]))
        for name, cores in {"a": 2, "b": 8}.items()
    ]
    cluster = Cluster(found, quotas={("s", "cpu"): 3}, pools=[Pool("s", "image", CORE, 2, {"b": 2})])
    assert plan(cluster).pools == {("s", "image"): {"b": 2}}
    decided = plan(replace(cluster, jobs=[job(1, 2, shape=CORE, image="image")]))
    assert (decided.starts, decided.pools) == ({1: {"b": 2}}, {("s", "image"): {"a": 1}})


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        (job(1, 17, "low"), "It needs 17 workers (each with 1 GPU), and the whole cluster has room for 16."),
        (job(1, 9), 'It needs 9 GPUs, and the quota of space "s" is 8 GPUs.'),
        (
            job(1, 1, shape=Shape("gpus", Amounts(gpus=1))),
            'No node has GPUs of type "gpus". Did you mean "gpu"?',
        ),
        (job(1, 16, "auto", most=99), None),
    ],
)
def test_what_can_never_fit_is_refused(wanted, words):
    a, b = nodes("ab")
    found = refusal(Cluster([a._replace(closed="is cordoned"), b], quotas=quotas(s=8)), wanted)
    assert found.startswith(words) if words else found is None
