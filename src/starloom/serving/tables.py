"""A predictor's embeddings, which take in a delta while requests go on reading them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from starloom.feed import routing
from starloom.feed.rows import Rows, recency_of
from starloom.feed.table import Table
from starloom.jit import Array
from starloom.storage.checkpoints import Checkpoint

_COPIED_ROWS = 2**18


class View(NamedTuple):
    """The rows of one dim as of one checkpoint. What a view shows never changes."""

    main: Rows
    #: Hides the rows of `main` that have its keys, so those can be rewritten meanwhile.
    overlay: Rows | None = None
    #: Rows whose recency is below this count as evicted.
    floor: int = 0

    def vectors(self, keys: Array) -> Array:
        out = _gathered(self.main, self.main.find_recent(keys, self.floor))
        if self.overlay:
            places = self.overlay.find(keys)
            changed = np.flatnonzero(places >= 0)
            out[changed] = _gathered(self.overlay, places[changed])
        return out

    def merged(self) -> "View":
        """The same rows without an overlay. Call it only once no earlier view is being read."""
        main = self.main
        if self.overlay:
            main.make_room(self.overlay.count)
            main.put(*self.overlay.contents())
        if self.floor > main.floor and 4 * main.count_below(self.floor) > main.count:
            main = _without_evicted(main, self.floor)
        return View(main, None, self.floor)


def load(dim: int, held: View | None, layers: Sequence[Checkpoint], pulse: Callable[[], None]) -> View:
    """`held` with these layers on top. Optimizer state is not even fetched."""
    table = Table(dim, None)
    for _ in table.load(layers, 0, 1):
        pulse()
    return View(held.main, table.rows, table.rows.floor) if held else View(table.rows, None, table.rows.floor)


def _gathered(rows: Rows, places: Array) -> Array:
    out = np.empty((len(places), rows.values.shape[1]), np.float32)
    routing.gather(rows.values, places, out)
    return out


def _without_evicted(rows: Rows, floor: int) -> Rows:
    """A copy, because evicting in place moves rows under their readers."""
    kept = Rows(rows.values.shape[1])
    kept.floor = floor
    for start in range(0, rows.count, _COPIED_ROWS):
        keys, steps, values = rows.contents(start, start + _COPIED_ROWS)
        wanted = recency_of(keys, steps) >= floor
        kept.put(keys[wanted], steps[wanted], values[wanted], are_new=True)
    return kept
