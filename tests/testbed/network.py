"""A private network for one command and the servers that it starts.

HDFS and Ceph run without authentication, so nothing else may reach them. The command also gets its own
mounts, for CephFS and /etc/hosts, and its own process ids, so that no daemon outlives it.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

HOSTS = Path("/etc/hosts")
HOSTS_HEADING = "# The private network of Starloom's testbed."


def is_private():
    """Asks the mounted hosts file, because tests clear and replace environment variables."""
    return HOSTS.exists() and HOSTS.read_text().startswith(HOSTS_HEADING)


def require_private(server):
    if not is_private():
        raise RuntimeError(f"{server} needs the private network: use `python -m tests.testbed run COMMAND`.")


def run(command):
    """Runs `command` in the private network, and returns its exit status."""
    if is_private():
        return exit_status(subprocess.call(command))
    if os.geteuid() != 0:
        raise PermissionError("Only root can make the testbed's private network.")
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment["AWS_EC2_METADATA_DISABLED"] = "true"
    # However this process dies, unshare dies with it, and takes everything inside along.
    tied = ["setpriv", "--pdeathsig", "KILL"]
    unshare = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child"]
    init = [sys.executable, "-m", "tests.testbed.init"]
    leave_interrupts_to_the_command()
    return exit_status(subprocess.call([*tied, *unshare, *init, *command], env=environment))


def leave_interrupts_to_the_command():
    """Ctrl-C reaches the command too, which needs time to report. SIG_IGN would be inherited by it."""
    signal.signal(signal.SIGINT, lambda *_: None)


def exit_status(returncode):
    """As a shell reports it: 128 plus the signal, for a process that was killed."""
    return returncode if returncode >= 0 else 128 - returncode
