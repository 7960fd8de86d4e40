"""The warm pool: imports what workers need, once, and then forks a launcher for each attempt.

It never reads an assignment or a secret, runs no user's code, and never starts TensorFlow's runtime, so
it has no GPU. Each worker is a copy of it that is used once. All that workers leave for later ones are
the programs that XLA compiled, which it finds again only for the very same graph.
"""

import os
import secrets
import shutil
import signal
import socket
import sys
import traceback
from pathlib import Path

from starloom.spec.attempt_folder import AttemptFolder
from starloom.worker import launcher
from starloom.worker.warming import warm_up


def main() -> None:
    root, requests = Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))
    # Only within one pool's life are the processor, the libraries and their settings known to be the same.
    shutil.rmtree(compiled := root / "compiled", ignore_errors=True)
    compiled /= secrets.token_hex(4)
    warm_up()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended launchers need no waiting for
    while (request := socket.recv_fds(requests, 4096, 2))[0]:
        name, (lock, log), *_ = request
        if os.fork() == 0:
            requests.close()
            _become_launcher(AttemptFolder(root / name.decode()), lock, log, compiled)
        os.close(lock)
        os.close(log)
    os._exit(0)


def _become_launcher(folder: AttemptFolder, lock: int, log: int, compiled: Path) -> None:
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log, stream.fileno())
        os.close(log)
        os.chdir(folder.path)
        launcher.launch(folder, lock, compiled)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
