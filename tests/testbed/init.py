"""Process 1 of the private network: sets it up, runs the command and reaps orphans until that ends."""

import os
import signal
import socket
import subprocess
import sys
import tempfile

from tests.testbed import cos, network


def main(command):
    if os.getpid() != 1:
        sys.exit("This would change the machine's own mounts. Use `python -m tests.testbed run COMMAND`.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    _mount_hosts()
    network.leave_interrupts_to_the_command()
    # unshare blocks SIGINT and SIGTERM while it waits, and a mask would be passed on to every process.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"Cannot run {command[0]}: {error.strerror}.")
    while True:
        pid, status = os.wait()
        if pid == child.pid:
            return network.exit_status(os.waitstatus_to_exitcode(status))


def _mount_hosts():
    names = ["localhost", socket.gethostname(), *cos.HOST_NAMES]
    with tempfile.NamedTemporaryFile("w") as hosts:
        print(
            network.HOSTS_HEADING, *(f"127.0.0.1 {name}" for name in names), sep="\n", file=hosts, flush=True
        )
        os.chmod(hosts.name, 0o644)
        subprocess.run(["mount", "--bind", hosts.name, network.HOSTS], check=True)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
