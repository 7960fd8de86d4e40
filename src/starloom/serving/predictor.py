"""One whole model in one process, which moves from release to release between two batches."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from starloom.feed.batch import Batcher
from starloom.feed.layout import DENSE, SCALER, dims_of
from starloom.feed.metrics import correction_of, scores_of
from starloom.feed.network import build_model, own_code
from starloom.feed.scaling import Scaler
from starloom.jit import Array
from starloom.serving import tables
from starloom.serving.requests import Request, RequestDecoder
from starloom.spec.release import Release
from starloom.spec.work import score_columns
from starloom.storage.checkpoints import Checkpoint
from starloom.storage.formats.records import BadRecordError
from starloom.storage.stores import Stores
from starloom.training.replica import Replica, padded

#: XLA compiles each batch size, so there are few, and all are compiled before a request meets them.
#: People ask for round numbers of candidates.
_SIZES = (16, 50, 100, 128, 200, 300, 400, 512, 768, 1024)

Answer = dict[str, Any]


@dataclass(frozen=True)
class _Loaded:
    release: Release
    decoder: RequestDecoder
    batcher: Batcher
    replica: Replica
    views: dict[int, tables.View]

    def logits(self, requests: Sequence[Request]) -> Array:
        batch = self.batcher.prepare(self.decoder(requests))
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

    def score(self, bodies: Sequence[bytes]) -> list[Answer]:
        """Raises `BadRecordError`, `BadValueError` or `TooLargeError` if any request is bad."""
        with self._lock:
            loaded = self._loaded
            requests, release = list(map(loaded.decoder.read, bodies)), loaded.release
            bounds = list(accumulate((len(request.spans) for request in requests), initial=0))
            logits = loaded.logits(requests) if bounds[-1] else np.empty((0, len(release.spec.data.label)))
        if not np.isfinite(logits).all():
            raise BadRecordError("the model's output is not a finite number. Look for extreme values.")
        self.absent.update(name for request in requests for name in request.absent)
        columns = dict(zip(score_columns(release.spec), scores_of(release.spec, logits), strict=True))
        return [
            {"model": release.model, "revision": release.revision}
            | {name: scores[start:stop].tolist() for name, scores in columns.items()}
            for start, stop in pairwise(bounds)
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
        decoder = held.decoder if held and held.release.spec == spec else RequestDecoder(spec)
        if held and _shape(held.release) == _shape(release):
            return _Loaded(release, decoder, batcher, held.replica, views), dense
        with own_code(release.code):
            loaded = _Loaded(release, decoder, batcher, Replica(build_model(spec)), views)
            loaded.replica.load(dense)
            for size in _SIZES:
                loaded.logits([decoder.blank(size)])
                pulse()
        return loaded, None


def _shape(release: Release) -> object:
    return release.spec.features, release.spec.model, release.spec.data.label, release.code
