"""The process of a pod. It takes its ticket, runs a launcher, and reports through the store.

A warm pod differs only in that its ticket comes later.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

from starloom import __version__
from starloom.cluster.channel import Channel
from starloom.errors import StarloomError
from starloom.spec.attempt_folder import AttemptFolder
from starloom.spec.pods import TICKET_FILE, TICKET_FOLDER, Report, Ticket
from starloom.storage.stores import Stores
from starloom.worker.courier import Courier
from starloom.worker.launcher import Launcher, Outside
from starloom.worker.warming import warm_up

#: The server takes an exit with 1 before any report to mean that the image is wrong.
_TRY_AGAIN = 75


def main() -> int:
    # Process 1 has no default action for any signal.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))
    content = _await_ticket(Path(TICKET_FOLDER, TICKET_FILE))
    if (theirs := json.loads(content)["version"]).split(".")[:2] != __version__.split(".")[:2]:
        sys.exit(f"The image has Starloom {__version__} and the server {theirs}. Rebuild the image.")
    try:
        return _run(Ticket.model_validate_json(content))
    except StarloomError as error:
        print(error, file=sys.stderr)
        return _TRY_AGAIN


def _await_ticket(path: Path) -> bytes:
    if not path.exists():
        warm_up()
        print("Warm.", flush=True)
    while not path.exists():
        time.sleep(0.02)
    return path.read_bytes()


def _run(ticket: Ticket) -> int:
    index = int(os.environ["JOB_COMPLETION_INDEX"]) if ticket.index is None else ticket.index
    store = Stores(ticket.credentials.stores).at(ticket.folder)
    channel = Channel(store, ticket.folder, ticket.key.get_secret_value().encode())
    # A second run would write over the first one's checkpoints.
    if channel.report(index).read() or (assignment := channel.assignment.read()) is None:
        raise StarloomError("This attempt has run already.")
    channel.report(index).write(Report(pulse=time.time()))
    folder = AttemptFolder(Path("attempt").absolute())
    folder.prepare(assignment, ticket.credentials)
    courier = Courier(channel, folder, ticket, index, assignment.resources.workers)
    courier.fetch_links()
    outside = Outside(
        ticket.pods,
        index,
        ticket.host,
        ticket.stop_timeout,
        courier.start,
        courier.add_line,
        courier.others_quiet_for,
    )
    endings = Launcher(folder, outside).run()
    courier.finish(endings)
    return int(any(ending.outcome.failure for ending in endings))


if __name__ == "__main__":
    sys.exit(main())
