"""The real API over a `World`, whose jobs never run."""

import socket
import threading
from contextlib import contextmanager

import uvicorn

from starloom.server.app import create_app
from starloom.server.monitoring import Monitor
from starloom.server.people import Caller

TOKEN = "the-token"


@contextmanager
def served(world):
    """Gives its URL."""

    def identify(token):
        with world.catalog.transaction() as session:
            return Caller.named(session, "admin") if token == TOKEN else None

    app = create_app(
        world.catalog, world.scheduler, Monitor(world.catalog, world.scheduler), lambda: None, identify
    )
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
