"""The map of the cluster, its quotas and its queue."""

from collections import Counter, defaultdict

from fastapi import APIRouter, Response

from starloom.plugins.rendering import ROWS, page
from starloom.plugins.visitors import Visitor
from starloom.spec.api import NodeView

router = APIRouter()

#: A node with more GPUs, cores or slots than this has several in a cell.
_CELLS = 16


@router.get("/cluster")
def show_cluster(client: Visitor) -> Response:
    cluster, switches = client.cluster(), defaultdict(list)
    totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for node in sorted(cluster.nodes, key=lambda node: (node.switch, node.name)):
        amounts = _amounts(node)
        switches[node.switch].append((node, amounts, _cells(node, amounts)))
        for standing, amount in amounts.items():
            totals[node.kind][standing] += amount
    queue = client.jobs(everywhere=True, state="queued", limit=ROWS)
    return page(
        "cluster", me=client.users.me(), switches=switches, totals=totals, usage=cluster.usage, queue=queue
    )


def _amounts(node: NodeView) -> dict[str, float]:
    held = {"high": node.high, "low": node.low, "others": node.others}
    return held | {"closed" if node.closed else "free": max(0, node.capacity - sum(held.values()))}


def _cells(node: NodeView, amounts: dict[str, float]) -> list[str]:
    count, reached = min(_CELLS, round(node.capacity)), 0.0
    cells = Counter[str]()
    for standing, amount in amounts.items():
        reached += amount
        cells[standing] = min(count, round(reached * count / (node.capacity or 1))) - cells.total()
    return list(cells.elements())
