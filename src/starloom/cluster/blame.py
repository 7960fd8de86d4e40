"""From how each worker ended to how the attempt did."""

import re
import signal
from collections.abc import Iterable

from starloom.spec.work import Ending, Failure, Outcome

STOPPED = Failure(cause="stopped", message="Stopped on request.")

_WAITING = re.compile(r"starloom/training/communicator\.py|/horovod/|torch/(distributed|autograd)/")


def judge(endings: Iterable[Ending]) -> Outcome:
    """Name the cause, which is not that the other workers lost a peer. Of equals, the first."""
    endings = sorted(endings, key=lambda ending: (_standing(ending), ending.at))
    failures = [ending.outcome.failure for ending in endings if ending.outcome.failure]
    if endings[0].outcome.failure and failures[0].cause == "stall":
        # Each pod knows only its own workers' stacks.
        stalls = [failure.message.partition("\n\n") for failure in failures if failure.cause == "stall"]
        stacks = "\n\n".join(sorted(stacks for _, _, stacks in stalls))
        message = f"{stalls[0][0]}{_laggards(stacks)}\n\n{stacks}"
        return Outcome(failure=Failure(cause="stall", message=message))
    return endings[0].outcome


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"


def _laggards(stacks: str) -> str:
    """Names the workers that are not in a collective, if the others are."""
    _, *found = re.split(r"(?m)^Worker (\d+):$", stacks)
    ranks = [rank for rank, stack in zip(found[::2], found[1::2], strict=True) if not _WAITING.search(stack)]
    return f" The others wait for worker {', '.join(ranks)}." if 0 < len(ranks) < len(found) // 2 else ""


def _standing(ending: Ending) -> int:
    """Losing a peer, above all while they meet, can raise anything. A real error comes again."""
    if (failure := ending.outcome.failure) is None:
        return 6 if ending.awaits_others else 0
    if failure.cause == "crash":
        return 3 if ending.is_silent else 5
    return {"stopped": 2, "error": 4}.get(failure.cause, 1)
