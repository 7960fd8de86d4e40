"""The allreduce that a job would choose against the best one, on pods that are joined at 1 Gbit/s."""

from benchmarks import projection
from starloom.spec.supervised import Communication
from starloom.training import tuning
from starloom.training.communicator import connect
from starloom.training.seat import Seat
from tests.support import ranks
from tests.testbed import links

#: Pods, and workers in each.
TEAMS = ((2, 1), (2, 2), (3, 2))
#: In bytes. A job measures none of these.
SIZES = [10**4, 10**5, 10**6, 10**7, 3 * 10**7]


def time_twice(seat: Seat) -> list[dict]:
    """As a job does, and then for longer."""
    with connect(seat, shared_memory=False, gradients=Communication()) as team:
        return [
            tuning.time_algorithms(team, team.algorithms, tuning.SIZES).model_dump(),
            tuning.time_algorithms(team, team.algorithms, SIZES, limits=(200, 1.5)).model_dump(),
        ]


def measure() -> dict[str, float]:
    worst, measured = 1.0, {}
    for count, local_size in TEAMS:
        with links.pods(count) as pods:
            processes = [
                ranks.start(time_twice, [[count * local_size]], i, count, pods[0].address, pod.prefix)
                for i, pod in enumerate(pods)
            ]
            answers = [ranks.results_of(process) for process in processes]
        guide, found = map(tuning.Timings.model_validate, answers[0][0][0])
        measured[count, local_size] = found
        print(f"{count} pods of {local_size}, ms", *(f"{name:>13}" for name in found.seconds), " chosen")
        for size in SIZES:
            ratio = found.least(size) / found.cost(chosen := guide.best(size), size)
            times = (f"{1000 * found.cost(name, size):13.2f}" for name in found.seconds)
            print(f"{size:15,}", *times, f" {chosen} {ratio:.2f}")
            worst = min(worst, ratio)
    return {"auto_vs_best_allreduce": worst} | projection.check_and_project(measured)
