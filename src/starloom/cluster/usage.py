"""Who holds what of a cluster."""

from collections import Counter, defaultdict
from collections.abc import Collection

from starloom.cluster.quotas import Ledger
from starloom.cluster.state import Amounts, Cluster, Node, in_sizes
from starloom.spec.api import ClusterView, NodeView, UsageView
from starloom.spec.resources import CPU, SLOT


def view(cluster: Cluster, spaces: Collection[str]) -> ClusterView:
    jobs = sorted(cluster.jobs, key=lambda job: job.id)
    covered = Ledger(
        cluster, [job for job in jobs if job.placement], [job for job in jobs if not job.placement]
    ).covered
    by_account: dict[tuple[str, str], Counter[str]] = defaultdict(
        Counter, {key: Counter() for key in cluster.quotas}
    )
    by_node: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    holders = [(job.space, job.shape, job.placement, "high" if job.id in covered else "low") for job in jobs]
    holders += [(pool.space, pool.shape, pool.placement, "high") for pool in cluster.pools]
    for space, shape, placement, standing in holders:
        for node, workers in placement.items():
            by_node[node, shape.kind][standing] += workers * shape.size
            by_account[space, shape.kind][standing] += workers * shape.size
    for job in jobs:
        by_account[job.account]["waiting"] += 0 if job.placement else job.size
    usage = [
        UsageView(
            space=space,
            kind=kind,
            quota=cluster.quotas.get((space, kind), 0 if kind in cluster.rationed else None),
            **{standing: sizes[standing] / in_sizes(kind, 1) for standing in ("high", "low", "waiting")},
        )
        for (space, kind), sizes in sorted(by_account.items())
        if space in spaces
    ]
    return ClusterView(nodes=[_node_view(node, by_node) for node in cluster.nodes if node.kinds], usage=usage)


def _node_view(node: Node, held: dict[tuple[str, str], Counter[str]]) -> NodeView:
    kind = min(node.kinds, key=lambda kind: kind == CPU)

    def size(amounts: Amounts) -> int:
        return {CPU: amounts.millicores, SLOT: amounts.slots}.get(kind, amounts.gpus)

    ours = held[node.name, kind]
    sizes = {
        "capacity": size(node.capacity),
        "others": size(node.taken),
        "high": ours["high"],
        "low": ours["low"],
    }
    amounts = {name: amount / in_sizes(kind, 1) for name, amount in sizes.items()}
    return NodeView(name=node.name, switch=node.switch, kind=kind, closed=node.closed, **amounts)
