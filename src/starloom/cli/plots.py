"""The picture of a replay."""

from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from starloom.cluster.simulator import Replay


def draw(replay: Replay, path: Path) -> None:
    figure = Figure(figsize=(11, 8), layout="constrained")
    use, queue, waits = figure.subplots(3)
    hours = [moment.time / 3600 for moment in replay.moments]
    use.fill_between(hours, [moment.busy_gpus for moment in replay.moments], step="post", linewidth=0)
    use.axhline(replay.gpus, color="grey", linestyle=":")
    use.set(ylabel="GPUs in use", xlabel="hours", ylim=(0, None))
    queue.sharex(use)
    queue.step(hours, [moment.waiting_jobs for moment in replay.moments], where="post", linewidth=0.8)
    queue.set(ylabel="jobs waiting", xlabel="hours", ylim=(0, None))
    by_space = defaultdict(list)
    for job, seconds in replay.waits().items():
        by_space[job.space].append(max(0, seconds) / 60)
    lines = [waits.ecdf(minutes) for minutes in by_space.values()]
    waits.set_xscale("symlog", linthresh=1)
    waits.set(ylabel="share of jobs", xlabel="minutes not running, at most", xlim=(0, None))
    if len(lines) <= 10:
        for text in waits.legend(lines, list(by_space), loc="lower right").get_texts():
            text.set_parse_math(False)
    figure.savefig(path, dpi=120)
