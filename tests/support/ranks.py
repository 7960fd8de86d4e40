"""Running a function on real Horovod ranks, forked from one process that has imported TensorFlow."""

import json
import multiprocessing
import os
import pkgutil
import socket
import subprocess
import sys
import traceback
from contextlib import nullcontext

from starloom.cluster.environment import process_settings
from starloom.spec.pods import RENDEZVOUS_PORT
from starloom.training.processes import die_with_parent
from starloom.training.seat import Seat


def start(function, teams, pod=0, pods=1, host="127.0.0.1", prefix=()):
    """`function(seat, *arguments)` runs on each team, given as `(size, *arguments)`, one after another."""
    order = json.dumps([f"{function.__module__}:{function.__name__}", teams, pod, pods, host])
    return subprocess.Popen(
        [*prefix, sys.executable, "-m", __name__, order],
        env=os.environ | process_settings() | {"TF_NUM_INTRAOP_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
    )


def results_of(process):
    """For each team, what each of this pod's ranks returned."""
    output, _ = process.communicate()
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


def _rank(function, seat, arguments, results):
    die_with_parent()
    try:
        results.put((seat.rank, function(seat, *arguments)))
    except BaseException:
        traceback.print_exc()
        results.put(None)


def _main(name, teams, pod, pods, host):
    from starloom.training.communicator import preload

    die_with_parent()
    function, context, found = pkgutil.resolve_name(name), multiprocessing.get_context("fork"), []
    preload()
    for number, (size, *arguments) in enumerate(teams):
        results, local_size, address = (
            context.SimpleQueue(),
            size // pods,
            (host, (pods > 1) * (RENDEZVOUS_PORT + number)),
        )
        with nullcontext() if pod else socket.create_server(address, backlog=128) as listener:
            address = listener.getsockname() if listener else address
            seats = [
                Seat(pod * local_size + i, size, local_size, address, listener) for i in range(local_size)
            ]
            ranks = [context.Process(target=_rank, args=(function, s, arguments, results)) for s in seats]
            for rank in ranks:
                rank.start()
        answers = dict(results.get() or os._exit(1) for _ in ranks)
        found.append([answers[seat.rank] for seat in seats])
        for rank in ranks:
            rank.join()
    print(json.dumps(found))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
