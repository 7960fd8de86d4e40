"""What a pod is given, and what it reports through the store."""

from pydantic import SecretStr

from starloom.spec.access import Confidential, Credentials
from starloom.spec.schema import Record
from starloom.spec.work import Ending, Progress

#: Where a pod finds its ticket, which is a Kubernetes Secret.
TICKET_FOLDER, TICKET_FILE = "/run/starloom", "ticket.json"
#: Where the workers meet, in the first pod.
RENDEZVOUS_PORT = 29500


class Ticket(Confidential):
    #: Of the server.
    version: str
    #: The attempt's channel in the store, and the key that it is sealed with.
    folder: str
    key: SecretStr
    #: Without links, which may be more than a Secret holds.
    credentials: Credentials
    has_links: bool
    pods: int
    #: None if the pod has it from its Job.
    index: int | None = None
    #: Of the first pod.
    host: str
    stop_timeout: float


class Report(Record):
    """A pod's latest word."""

    progress: Progress | None = None
    #: When one of its workers last got something done.
    pulse: float = 0.0
    #: How many pages of its log are in the store.
    pages: int = 0
    #: Set once its workers are gone.
    endings: list[Ending] | None = None
