"""Carries worker 0's scalars, tables and images to the store: for the server, and for TensorBoard."""

import io
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import islice

from starloom.errors import StarloomError
from starloom.spec import events, locations
from starloom.spec.events import Events, Exhibit, Point
from starloom.storage import tensorboard
from starloom.storage.store import Store

_BATCH_SECONDS = 1.0
#: A store cannot append, so TensorBoard gets one file after another, ever more rarely.
_FILE_SECONDS, _FILE_SHARE_OF_AGE = (10.0, 600.0), 0.1
#: While the store is away, a scalar with more points than this is thinned.
_HELD_POINTS = 20_000


class Journal:
    """It never holds up training, and a store that does not answer fails nothing."""

    def __init__(self, store_at: Callable[[str], Store], folder: str, attempt: int) -> None:
        self._store_at, self._folder, self._attempt = store_at, folder, attempt
        self._scalars: dict[str, list[Point]] = {}
        self._exhibits: dict[str, Exhibit] = {}
        self._unfiled: dict[str, list[Point]] = defaultdict(list)
        #: Kept until it is written, so that a write that is repeated holds the same.
        self._batch: Events | None = None
        self._batches = self._files = 0
        self._began = self._filed = time.time()
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="journal", daemon=True)

    def note(self, step: int, values: Mapping[str, float | None], at: float | None = None) -> None:
        with self._lock:
            for name, value in values.items():
                if name in self._scalars or len(self._scalars) < events.MAX_SCALARS:
                    finite = value if value is not None and math.isfinite(value) else None
                    (points := self._scalars.setdefault(name, [])).append(
                        Point(step, at or time.time(), finite)
                    )
                    if len(points) > _HELD_POINTS:
                        points[:] = _thinned(points, _HELD_POINTS // 2)
            self._start()

    def show(self, exhibit: Exhibit) -> None:
        with self._lock:
            if exhibit.name in self._exhibits or len(self._exhibits) < events.MAX_EXHIBITS:
                self._exhibits[exhibit.name] = exhibit
            self._start()

    def close(self, seconds: float) -> None:
        """Wait so long for the store to take the rest."""
        self._closing.set()
        if self._thread.ident:
            self._thread.join(seconds)
        if self._thread.is_alive():
            print("The store has not taken the last points, tables and images, so they are lost.", flush=True)

    def _start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def _run(self) -> None:
        while True:
            is_last = self._closing.wait(_BATCH_SECONDS)
            try:
                self._write_batch()
                while self._exhibits and is_last:
                    self._write_batch()
                shortest, longest = _FILE_SECONDS
                pause = min(max(shortest, _FILE_SHARE_OF_AGE * (self._filed - self._began)), longest)
                if self._unfiled and (is_last or time.time() - self._filed > pause):
                    self._write_file()
                if is_last:
                    return
            except StarloomError:
                time.sleep(_BATCH_SECONDS)

    def _write_batch(self) -> None:
        if self._batch:
            self._send(self._batch)
        with self._lock:
            scalars = {name: points for name, points in self._scalars.items() if points}
            self._scalars.update({name: [] for name in scalars})
            shown = list(islice(self._exhibits, events.EXHIBITS_AT_ONCE))
            exhibits = [self._exhibits.pop(name) for name in shown]
        if scalars or exhibits:
            if sum(map(len, scalars.values())) > events.MAX_POINTS:
                most = events.MAX_POINTS // len(scalars)
                scalars = {name: _thinned(points, most) for name, points in scalars.items()}
            self._send(Events(scalars=scalars, exhibits=exhibits))

    def _send(self, batch: Events) -> None:
        self._batch = batch
        self._write(events.events_path(self._attempt, self._batches + 1), batch.model_dump_json().encode())
        self._batch, self._batches = None, self._batches + 1
        for name, points in batch.scalars.items():
            self._unfiled[name] += points

    def _write_file(self) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        name = f"events.out.tfevents.{self._began:.0f}.{self._attempt:06}.{self._files:08}"
        self._write(f"tensorboard/{name}", tensorboard.encode(self._unfiled))
        self._unfiled.clear()
        self._files, self._filed = self._files + 1, time.time()

    def _write(self, path: str, content: bytes) -> None:
        url = locations.join(self._folder, path)
        self._store_at(url).write(url, io.BytesIO(content))


def _thinned(points: list[Point], most: int) -> list[Point]:
    """Evenly, keeping the last."""
    return points[:: -math.ceil(len(points) / most)][::-1]
