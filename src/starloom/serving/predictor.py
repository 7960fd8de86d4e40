"""One whole model in one process, which moves from release to release between two batches."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from starloom.feed.batch import Batcher
from starloom.feed.decoding import Decoder
from starloom.feed.layout import DENSE, SCALER, dims_of
from starloom.feed.metrics import correction_of, scores_of
from starloom.feed.network import build_model, own_code
from starloom.feed.scaling import Scaler
from starloom.jit import Array
from starloom.serving import tables
from starloom.serving.requests import Request, rows_of
from starloom.spec.release import Release
from starloom.spec.work import score_columns
from starloom.storage.checkpoints import Checkpoint
from starloom.storage.formats.records import BadRecordError
from starloom.storage.stores import Stores
from starloom.training.replica import Replica, padded

#: XLA compiles each batch size, so there are few, and all are compiled before a request meets them.
_SIZES = (16, 128, 256, 512, 1024)

Answer = dict[str, Any]


@dataclass(frozen=True)
class _Loaded:
    release: Release
    decoder: Decoder
    batcher: Batcher
    replica: Replica
    views: dict[int, tables.View]

    def logits(self, requests: Sequence[Request]) -> Array:
        batch = self.batcher.prepare(self.decoder(rows_of(requests, self.decoder.columns.names)))
        inputs = batch.inputs({dim: self.views[dim].vectors(found.keys) for dim, found in batch.keys.items()})
        pieces = []
        for start in range(0, batch.size, _SIZES[-1]):
            rows = min(batch.size - start, _SIZES[-1])
            some = {name: array[start : start + rows] for name, array in inputs.items()}
            pieces.append(
                self.replica.predict(padded(some, next(size for size in _SIZES if size >= rows)))[:rows]
            )
        return np.asarray(np.concatenate(pieces) + correction_of(self.release.spec))


class Predictor:
    def __init__(self, release: Release, stores: Stores, pulse: Callable[[], None] = lambda: None) -> None:
        self._stores, self._lock = stores, threading.Lock()
        #: For each input, how many requests did not name it.
        self.absent: Counter[str] = Counter()
        self._loaded = self._prepare(release, None, pulse)[0]

    @property
    def release(self) -> Release:
        return self._loaded.release

    @property
    def rows(self) -> int:
        return sum(view.main.count for view in self._loaded.views.values())

    def score(self, requests: Sequence[Request]) -> list[Answer]:
        """Raises `BadRecordError` or `BadValueError` if any request is bad."""
        with self._lock:
            loaded = self._loaded
            release, names = loaded.release, loaded.decoder.columns.names
            absent = [_absent(request, names) for request in requests if request.candidates]
            logits = loaded.logits(requests) if absent else np.empty((0, len(release.spec.data.label)))
        if not np.isfinite(logits).all():
            raise BadRecordError("the model's output is not a finite number. Look for extreme values.")
        self.absent.update(name for lacking in absent for name in lacking)
        columns = dict(zip(score_columns(release.spec), scores_of(release.spec, logits), strict=True))
        return [
            {"model": release.model, "revision": release.revision}
            | {name: scores[start:stop].tolist() for name, scores in columns.items()}
            for start, stop in pairwise(
                accumulate((len(request.candidates) for request in requests), initial=0)
            )
        ]

    def move_to(self, release: Release) -> None:
        """From one thread at a time. If this raises, the release before stays whole."""
        loaded, dense = self._prepare(release, self._loaded, lambda: None)
        with self._lock:
            if dense:
                loaded.replica.load(dense)
            self._loaded = loaded
        merged = replace(loaded, views={dim: view.merged() for dim, view in loaded.views.items()})
        with self._lock:
            self._loaded = merged

    def _prepare(
        self, release: Release, held: _Loaded | None, pulse: Callable[[], None]
    ) -> tuple[_Loaded, dict[str, Array] | None]:
        """Also gives the dense weights, if they are for a model that is in use."""
        spec, ref = release.spec, release.checkpoint
        since = held.release.checkpoint.identity if held else None
        if held and since == ref.identity:
            return replace(held, release=release), None
        if since not in [layer.identity for layer in ref.layers]:
            since = None
        checkpoint = Checkpoint(self._stores, ref)
        layers, views = checkpoint.layers_after(since), held.views if held and since else {}
        views = {dim: tables.load(dim, views.get(dim), layers, pulse) for dim in dims_of(spec)}
        dense, batcher = checkpoint.state(DENSE), Batcher(spec, Scaler.from_state(checkpoint.state(SCALER)))
        if held and _shape(held.release) == _shape(release):
            return _Loaded(release, Decoder(spec, "predict"), batcher, held.replica, views), dense
        with own_code(release.code):
            loaded = _Loaded(release, Decoder(spec, "predict"), batcher, Replica(build_model(spec)), views)
            loaded.replica.load(dense)
            for size in _SIZES:
                loaded.logits([Request({}, [{}] * size, set())])
                pulse()
        return loaded, None


def _shape(release: Release) -> object:
    return release.spec.features, release.spec.model, release.spec.data.label, release.code


def _absent(request: Request, names: Sequence[str]) -> list[str]:
    """An input that is absent is missing, so that a release with a new feature breaks no client."""
    lacking = [name for name in names if name not in request.own_names and name not in request.context]
    lacking = [name for name in lacking if not request.has(name)]
    if len(lacking) == len(names):
        raise BadRecordError(f"this names none of the model's inputs, such as {', '.join(names[:10])}.")
    return lacking
