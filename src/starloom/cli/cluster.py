"""`starloom cluster` and `starloom simulate`."""

import csv
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from starloom.cli.output import AsJson, err, out, show, show_record, show_records
from starloom.client import Client
from starloom.errors import SpecError
from starloom.spec.schema import suggest
from starloom.spec.spreadsheets import as_cell

if TYPE_CHECKING:
    from starloom.cluster.simulator import Replay


def cluster(as_json: AsJson = False) -> None:
    """Show what each node holds, and your spaces' use of their quotas."""
    found = Client().cluster()
    if as_json:
        show_record(found, as_json)
        return
    show_records("nodes", found.nodes, as_json)
    if found.usage:
        out.print()
        show_records("usage", found.usage, as_json)


def simulate(
    trace: Annotated[Path, typer.Argument(help="CSV with job,space,submit_s,duration_s,gpus.")],
    nodes: Annotated[int, typer.Option(min=1, max=100_000)],
    gpus_per_node: Annotated[int, typer.Option(min=1, max=1024)] = 8,
    nodes_per_switch: Annotated[int, typer.Option(min=1)] = 16,
    quota: Annotated[
        list[str] | None, typer.Option(help="SPACE=GPUS. Repeat it. By default all are equal.")
    ] = None,
    eviction_cost: Annotated[
        float, typer.Option(min=0, max=600, help="Seconds added to a job each time.")
    ] = 60,
    schedule: Annotated[Path | None, typer.Option(help="Write job,node,gpus,start_s,end_s here.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw use and waiting into a .png, .svg or .pdf.")] = None,
    as_json: AsJson = False,
) -> None:
    """Replay a trace of jobs through the planner."""
    from starloom.cluster import simulator
    from starloom.cluster.trace import read_trace

    jobs = read_trace(trace)
    spaces = sorted({job.space for job in jobs})
    quotas = (
        _read_quotas(quota, spaces)
        if quota
        else simulator.share_out(nodes * gpus_per_node, dict.fromkeys(spaces, 1))
    )
    for path in filter(None, (schedule, plot)):
        if not path.parent.is_dir() or path.is_dir() or path.resolve() == trace.resolve():
            raise SpecError(
                f"{path} cannot be written: name a file other than the trace, in a folder that exists."
            )
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SpecError(f"--plot: {plot} must end in .png, .svg or .pdf.")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise SpecError('--plot needs matplotlib. Install Starloom with its "plot" extra.')
    with err.status(f"Replaying {len(jobs):,} jobs"):
        replay = simulator.simulate(
            jobs, simulator.nodes_of(nodes, gpus_per_node, nodes_per_switch), quotas, eviction_cost
        )
    if schedule:
        _write_schedule(replay, schedule)
    if plot:
        from starloom.cli.plots import draw

        draw(replay, plot)
    show(replay.summary() | {"quotas": quotas}, as_json)


def _read_quotas(given: list[str], spaces: list[str]) -> dict[str, int]:
    quotas = dict.fromkeys(spaces, 0)
    for text in given:
        space, _, gpus = (part.strip() for part in text.rpartition("="))
        if not (space and gpus.isdecimal()):
            raise SpecError(f'--quota: "{text}" is not like news=16.')
        if space not in quotas:
            raise SpecError(f'--quota: the trace has no space "{space}". {suggest(space, spaces)}')
        quotas[space] = int(gpus)
    return quotas


def _write_schedule(replay: "Replay", path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["job", "node", "gpus", "start_s", "end_s"])
        for stint in sorted(replay.stints, key=lambda stint: stint.start):
            name = as_cell(stint.job.job)
            start, end = (f"{seconds:.15g}" for seconds in (stint.start, stint.end))
            rows.writerows([name, node, gpus, start, end] for node, gpus in stint.placement.items())
