"""Network namespaces that stand for pods, each joined to one switch by a link of limited speed."""

import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.support.processes import eventually


class Pod(NamedTuple):
    #: Runs a command within it.
    prefix: list[str]
    address: str


@contextmanager
def pods(count, rate="1gbit"):
    with ExitStack() as stack:
        switch, *holders = (stack.enter_context(_namespace()) for _ in range(count + 1))
        _run(switch, "ip link add switch type bridge", "ip link set switch up")
        shaping = f"root tbf rate {rate} burst 256kb latency 20ms"
        for i, holder in enumerate(holders):
            _run(
                switch,
                f"ip link add port{i} type veth peer name eth0 netns {holder}",
                f"ip link set port{i} master switch up",
                f"tc qdisc add dev port{i} {shaping}",
            )
            _run(
                holder,
                f"ip address add 10.77.0.{i + 1}/24 dev eth0",
                # Horovod's process sets ignore HOROVOD_GLOO_IFACE, and use the address of the host's name.
                f"hostname 10.77.0.{i + 1}",
                "ip link set eth0 up",
                "ip link set lo up",
                f"tc qdisc add dev eth0 {shaping}",
            )
        yield [Pod(_within(holder), f"10.77.0.{i + 1}") for i, holder in enumerate(holders)]


@contextmanager
def _namespace():
    """Gives the id of the process that holds it, which ends when its input does."""
    with subprocess.Popen(["unshare", "--net", "--uts", "cat"], stdin=subprocess.PIPE) as holder:
        eventually(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "cat\n", 5)
        yield holder.pid


def _within(holder):
    return ["nsenter", "--net", "--uts", "--target", str(holder)]


def _run(holder, *commands):
    for command in commands:
        subprocess.run([*_within(holder), *command.split()], check=True)
