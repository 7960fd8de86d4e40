"""For a command or function that Starloom runs: its inputs, results, checkpoints and notice to leave.

This needs only Python's own library, so any environment can import it. Outside a job it acts as the only
worker of one that is never preempted, and keeps nothing. It talks to its worker through a folder.
"""

from __future__ import annotations

import base64
import faulthandler
import io
import json
import math
import operator
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, SupportsFloat

MAX_STEP, MAX_EXHIBIT_BYTES = 2**53, 2**20

rank = int(os.environ.get("RANK", 0))
size = int(os.environ.get("WORLD_SIZE", 1))
local_rank = int(os.environ.get("LOCAL_RANK", 0))

_desk = Path(os.environ["STARLOOM_DESK"]) if "STARLOOM_DESK" in os.environ else None
_telling = threading.RLock()  # a signal's handler may report too
_seconds: dict[str, float] = {}
#: Each is called with every folder that is saved, and may add to it.
on_saving: list[Callable[[Path], None]] = []
#: Each is called with every report, table and image, as a line of JSON.
on_telling: list[Callable[[bytes], None]] = []


def mounted(name: str) -> Path:
    """The folder that holds one of the job's `inputs`."""
    if "STARLOOM_INPUTS" not in os.environ:
        raise LookupError(
            f'"{name}" cannot be mounted outside a job, unless STARLOOM_INPUTS names its parent.'
        )
    root = Path(os.environ["STARLOOM_INPUTS"])
    if not (root / name).is_dir():
        raise LookupError(f'The job has no input "{name}". It has {sorted(p.name for p in root.glob("*/"))}.')
    return root / name


def report(step: int | None = None, /, **metrics: SupportsFloat) -> None:
    """Worker 0's values are charted, and its latest ones become the version's metrics.

    :param step: where on the chart they go. By default, the number of this report.
    """
    if step is not None and not 0 <= (step := operator.index(step)) <= MAX_STEP:
        raise ValueError(f"A step is from 0 to 2**53, and this is {step}.")
    _tell(step=step, at=time.time(), metrics={name: float(value) for name, value in metrics.items()})


def table(name: str, rows: Any) -> None:
    """Show a table on the job's page: a list of mappings from column to value, or a pandas DataFrame."""
    if hasattr(rows, "to_dict"):
        has_labels = rows.index.names != [None] or rows.index.dtype.kind != "i"
        rows = (rows.reset_index() if has_labels else rows).to_dict("records")
    records = list(rows)
    if not all(hasattr(record, "keys") for record in records):
        raise TypeError(f'The rows of the table "{name}" must be mappings from column to value.')
    columns = list(dict.fromkeys(column for record in records for column in record))
    content = {
        "columns": [_text(column) for column in columns],
        "rows": [[_cell(record.get(column)) for column in columns] for record in records],
    }
    _check_size(name, len(json.dumps(content)))
    _tell(name=_text(name), table=content)


def image(name: str, picture: Any) -> None:
    """Show one on the job's page: PNG or JPEG as bytes or a path, a Matplotlib figure or a PIL image."""
    if isinstance(picture, (str, os.PathLike)):
        picture = Path(picture).read_bytes()
    elif not isinstance(picture, bytes):
        if not (save := getattr(picture, "savefig", None) or getattr(picture, "save", None)):
            raise TypeError(f'The image "{name}" is a {type(picture).__name__}. Draw it, or save it as PNG.')
        save(buffer := io.BytesIO(), format="png")
        picture = buffer.getvalue()
    media_type_of(picture)
    _check_size(name, len(picture))
    _tell(name=_text(name), image=base64.urlsafe_b64encode(picture).decode())


def media_type_of(picture: bytes) -> str:
    """No other kind is shown, since an SVG file could hold a script."""
    if not picture.startswith((b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff")):
        raise ValueError("An image must be PNG or JPEG.")
    return "image/png" if picture[1:4] == b"PNG" else "image/jpeg"


def pulse() -> None:
    """Say that work is getting done, as printing and reporting do. A job that does none has stalled."""
    if _desk:
        os.utime(_desk)


@contextmanager
def timing(activity: str) -> Iterator[None]:
    """Count some time as "input" or "communication". The rest counts as compute."""
    began = time.perf_counter()
    try:
        yield
    finally:
        spend(activity, time.perf_counter() - began)


def spend(activity: str, seconds: float) -> None:
    """As `timing`, for time that was measured otherwise."""
    if activity not in ("input", "communication"):
        raise ValueError(f'An activity is "input" or "communication", and not {activity!r}.')
    _seconds[activity] = _seconds.get(activity, 0) + seconds
    _write("seconds", _seconds)


def restored() -> Path | None:
    """The folder that was last saved, if this is not the job's first attempt."""
    return Path(folder) if (folder := os.environ.get("STARLOOM_RESTORED")) else None


def is_preempted() -> bool:
    """Whether the job must leave. A program that has once asked gets no SIGTERM, and 30 s to save."""
    if _desk and not (_desk / "patient").exists():
        (_desk / "patient").touch()
    return bool(_desk and (_desk / "stop").exists())


def wants_checkpoint() -> bool:
    """Whether to save now: on worker 0, when `checkpoints.every` has passed or the job is preempted."""
    return (is_preempted() or bool(_desk and (_desk / "due").exists())) and rank == 0


@contextmanager
def saving() -> Iterator[Path]:
    """Gives an empty folder, whose files then become one checkpoint. If preempted, the attempt ends there."""
    if rank:
        raise RuntimeError(f"Only worker 0 saves, and this is worker {rank}. Gather the state there.")
    with tempfile.TemporaryDirectory(dir=_desk) as scratch:
        (folder := Path(scratch, "files")).mkdir()
        yield folder
        for add in on_saving:
            add(folder)
        if _desk:
            folder.rename(_desk / "saved")
            while (_desk / "saved").exists():
                time.sleep(0.01)


def finish(value: Any) -> None:
    """Worker 0's value, which must fit in JSON, is part of the job's result."""
    _write("value", value)


def _check_size(name: str, size: int) -> None:
    if size > MAX_EXHIBIT_BYTES:
        raise ValueError(f'"{name}" takes {size:,} bytes, and at most 1 MiB can be shown. Save it instead.')


def _cell(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    is_plain = value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else _text(value)


def _text(value: Any) -> str:
    return str(value).encode(errors="replace").decode()


def _tell(**message: Any) -> None:
    line = json.dumps(message).encode() + b"\n"
    for listen in on_telling:
        listen(line)
    if _desk:
        with _telling, (_desk / "reports").open("wb") as pipe:
            pipe.write(line)


def _write(name: str, value: Any) -> None:
    if _desk:
        with tempfile.NamedTemporaryFile("w", dir=_desk, delete=False) as file:
            json.dump(value, file, default=_plain)
        os.replace(file.name, _desk / name)


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"A result must fit in JSON, and this holds a {type(value).__name__}.")
    return value.tolist()


def _confess(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
    """At once, because exiting takes long enough for the peers that it brings down to be blamed."""
    sys.__excepthook__(kind, error, traceback)
    _write(f"error-{os.getpid()}", f"{kind.__name__}: {error}")


if _desk:
    sys.excepthook = _confess
    faulthandler.register(signal.SIGUSR1, (_desk / f"stack-{os.getpid()}").open("w"))
