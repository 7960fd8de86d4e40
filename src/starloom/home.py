"""Where Starloom keeps things on this machine."""

import os
import tempfile
from pathlib import Path

#: The server of a home holds this lock, and writes its address and token to that file.
SERVER_LOCK, SERVER_FILE = "server.lock", "server.json"


def home() -> Path:
    """The folder that holds the catalog, the default store and the local server's token."""
    path = Path(os.environ.get("STARLOOM_HOME") or "~/.starloom").expanduser().absolute()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def cache() -> Path:
    """The folder for what can be made again, shared by every home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "starloom"


def write_private(path: Path, text: str) -> None:
    """Replace a file in one step, with one that only its owner can read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".", delete=False) as file:
        file.write(text)
    Path(file.name).replace(path)
