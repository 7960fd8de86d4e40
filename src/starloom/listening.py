"""The socket of a server."""

import socket

from starloom.errors import StarloomError


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """Also gives the URL at which this machine reaches it."""
    try:
        listener = socket.create_server((host, port), backlog=2048)
    except OSError as error:
        raise StarloomError(f"The server cannot listen at {host}:{port}: {error.strerror}.") from None
    # Accepted connections inherit this. Without it, each answer waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, f"http://{'127.0.0.1' if host == '0.0.0.0' else host}:{listener.getsockname()[1]}"
