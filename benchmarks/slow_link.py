"""Two workers across 1 Gbit/s: the time to the accuracy that stock Horovod reaches in about an epoch."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import fashion, ours
from starloom.cluster.blame import judge
from starloom.cluster.environment import process_settings
from starloom.spec.access import Credentials
from starloom.spec.attempt_folder import AttemptFolder
from starloom.spec.pods import RENDEZVOUS_PORT
from starloom.spec.supervised import SupervisedSpec
from starloom.training.communicator import hosting
from starloom.training.seat import Seat
from starloom.worker.launcher import Launcher, Outside
from tests.testbed import links

BATCH = 256
#: If int4 falls short of stock Horovod's accuracy, it starts again with the next number of steps.
STEPS = (232, 248, 264, 290, 348)
#: Half the standard error of an accuracy on 10,000 rows.
SLACK = 0.0017

STOCK, OURS = "Stock Horovod, fp16", "Starloom, int4"


def spec_of(steps: int, compression: str | None = None) -> SupervisedSpec:
    return fashion.spec_of(
        "wide",
        steps * BATCH,
        training={"batch_size": BATCH, "learning_rate": 0.001, "schedule": "linear", "shuffle": False},
        communication={"compression": compression},
        resources={"workers": 2},
    )


def run_ours(compression: str | None, pods: list[links.Pod], steps: int) -> list[float]:
    with tempfile.TemporaryDirectory() as scratch:
        assignment, commands = ours.assign(spec_of(steps, compression), f"{scratch}/store"), []
        for index in range(2):
            (folder := AttemptFolder(Path(scratch, str(index)))).prepare(assignment, Credentials())
            command = [sys.executable, "-m", __name__, str(folder.path), str(index), pods[0].address]
            commands.append((command, os.environ | process_settings()))
        return _together(pods, commands)


def run_peer(peer: str, pods: list[links.Pod], steps: int) -> list[float]:
    commands, host = [], pods[0].address
    for rank in range(2):
        command, environment = fashion.peer("data_parallel.py", spec_of(steps), peer=peer, rank=rank)
        cluster = {"worker": [f"{pod.address}:2222" for pod in pods]}
        environment["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})
        commands.append(([sys.executable, "-m", __name__, "peer", str(rank), host, *command], environment))
    return _together(pods, commands)


def _together(pods: list[links.Pod], commands: list[tuple[list[str], dict[str, str]]]) -> list[float]:
    """Gives their speed and accuracy. Each has process ids of its own, so nothing outlives it."""
    tied = ["setpriv", "--pdeathsig", "KILL", "unshare", "--pid", "--mount-proc", "--kill-child"]
    with tempfile.NamedTemporaryFile("a+") as log:
        processes = [
            subprocess.Popen(
                [*pod.prefix, *tied, *command],
                env={
                    name: value for name, value in environment.items() if not name.lower().endswith("_proxy")
                },
                stdout=log,
                stderr=log,
            )
            for pod, (command, environment) in zip(pods, commands, strict=True)
        ]
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.2)
        output = Path(log.name).read_text()
    if any(codes):
        raise SystemExit(output)
    return json.loads(re.findall(r"(?m)^\[[\d., ]+\]$", output)[-1])


def measure() -> dict[str, float]:
    sides = {
        STOCK: partial(run_peer, "horovod"),
        OURS: partial(run_ours, "int4"),
        "Starloom, fp16": partial(run_ours, "fp16"),
        "Starloom, uncompressed": partial(run_ours, None),
        "MultiWorkerMirroredStrategy": partial(run_peer, "mirrored"),
        "Starloom, topk": partial(run_ours, "topk"),  # which falls far short, and so has no ratio
    }
    seconds, target = {}, 0.0
    with links.pods(2) as pods:
        for name, run in sides.items():
            for steps in STEPS:
                speed, accuracy = run(pods, steps)
                print(
                    f"{name:28}{steps:4} steps{steps * BATCH / speed:7.1f} s  accuracy {accuracy:.4f}",
                    flush=True,
                )
                if accuracy >= (target := target or accuracy) - SLACK or name != OURS:
                    seconds[name] = steps * BATCH / speed
                    break
    names = ("vs_stock_horovod_1gbit", "fp16_vs_stock", "uncompressed_vs_stock", "mirrored_vs_stock")
    return {
        figure: seconds[STOCK] / seconds.get(side, float("inf"))
        for figure, side in zip(names, list(sides)[1:-1], strict=True)
    }


def _pod(folder: str, index: str, host: str, *command: str) -> None:
    """Our launcher, as a pod runs it. A peer gets the rendezvous that `horovodrun` would give it."""
    if folder == "peer":
        listener = None if int(index) else socket.create_server((host, RENDEZVOUS_PORT))
        with hosting(seat := Seat(int(index), 2, 1, (host, RENDEZVOUS_PORT), listener)):
            subprocess.run(command, env=os.environ | seat.variables(), check=True)
        return
    endings = Launcher(AttemptFolder(Path(folder)), Outside(2, int(index), host)).run()
    if endings:
        if not (result := (outcome := judge(endings)).result):
            raise SystemExit(outcome.failure)
        print(json.dumps([result.samples_per_second, result.metrics["accuracy"]]))


if __name__ == "__main__":
    _pod(*sys.argv[1:])
