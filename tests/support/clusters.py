"""Clusters for the planner, written by hand or drawn at random."""

from collections import Counter
from dataclasses import replace

from hypothesis import strategies as st

from starloom.cluster.planner import plan
from starloom.cluster.state import Amounts, Cluster, Demand, Node, Shape

GPU = Shape("gpu", Amounts(gpus=1))
SHAPES = [GPU, Shape("gpu", Amounts(1, 4000)), Shape("big", Amounts(1, 1000)), Shape("cpu", Amounts(0, 3000))]


def nodes(*switches, gpus=8):
    """`nodes("ab", "c")` are three nodes under two switches."""
    return [
        Node(name, Amounts(gpus=gpus), frozenset(["gpu"]), switch) for switch in switches for name in switch
    ]


def job(id_, gpus, priority="high", space="s", *, most=None, since=0, shape=GPU, **placement):
    flags = {
        name: placement.pop(name)
        for name in ("is_leaving", "is_endless", "image", "waited")
        if name in placement
    }
    return Demand(id_, space, shape, gpus, most or gpus, priority, since, placement=placement, **flags)


def carry_out(cluster, decided, *, at_once):
    """The state after a plan. Evicted jobs have left only if `at_once`."""

    def after(each):
        if each.id in decided.starts:
            waited = each.waited + cluster.now - each.since
            return replace(each, placement=decided.starts[each.id], since=cluster.now, waited=waited)
        if each.id in decided.evictions or each.is_leaving:
            left = replace(each, placement={}, since=cluster.now, is_leaving=False)
            return left if at_once else replace(each, is_leaving=True)
        return each

    return replace(cluster, jobs=list(map(after, cluster.jobs)), promised=decided.promised)


def free_of(cluster, jobs):
    """Worked out without the planner's own sums."""
    free = {node.name: Counter(node.capacity._asdict()) for node in cluster.nodes}
    for node in cluster.nodes:
        free[node.name].subtract(node.taken._asdict())
    for each in jobs:
        for name, workers in each.placement.items():
            free[name].subtract({key: workers * need for key, need in each.shape.need._asdict().items()})
    return free


def room_for(shape, cluster, jobs):
    free, needs = free_of(cluster, jobs), {key: n for key, n in shape.need._asdict().items() if n}
    usable = [node for node in cluster.nodes if shape.kind in node.kinds and not node.closed]
    return sum(max(0, min(free[node.name][key] // n for key, n in needs.items())) for node in usable)


@st.composite
def clusters(draw, shapes=tuple(SHAPES), priorities=("high", "low", "auto"), *, calm=False):
    """A state that the planner itself led to, with new jobs in its queue.

    In a calm one, no job is leaving, overdue or elastic, and no node is closed.
    """
    some = st.booleans().map(lambda drawn: drawn and not calm)
    found = [
        Node(
            f"n{i}",
            Amounts(draw(st.sampled_from([2, 4, 8])), 16_000),
            frozenset([draw(st.sampled_from(["gpu", "gpu", "big"])), "cpu"]),
            draw(st.sampled_from("xy")),
            Amounts(draw(st.integers(0, 1)), draw(st.sampled_from([0, 5000]))),
        )
        for i in range(draw(st.integers(1, 5)))
    ]
    accounts = st.tuples(st.sampled_from("ab"), st.sampled_from(sorted({shape.kind for shape in shapes})))
    cluster = Cluster(found, quotas=draw(st.dictionaries(accounts, st.integers(0, 16))))
    for is_last in (False, False, True):
        cluster = replace(cluster, now=cluster.now + (cluster.patience if draw(some) else 1))
        for _ in range(draw(st.integers(1, 8))):
            least, kind = draw(st.sampled_from([1, 1, 2, 3, 4, 8])), draw(st.sampled_from(priorities))
            new = job(
                len(cluster.jobs) + 1,
                least,
                kind,
                draw(st.sampled_from("ab")),
                most=least + 3 * draw(some),
                since=cluster.now,
                shape=draw(st.sampled_from(shapes)),
            )
            cluster = replace(cluster, jobs=[*cluster.jobs, new])
        if not is_last:
            cluster = carry_out(cluster, plan(cluster), at_once=not draw(some))
    if draw(some):
        cluster = replace(cluster, nodes=[found[0]._replace(closed="is cordoned"), *found[1:]])
    return cluster
