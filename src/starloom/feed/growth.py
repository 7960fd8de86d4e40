"""Carrying a parent's dense weights over to a model that has more features.

A layer that reads the features side by side gets zeros for the new ones, so the child begins by
scoring as its parent did.
"""

from collections.abc import Hashable, Mapping
from itertools import combinations

import numpy as np

from starloom.feed.layout import groups_of
from starloom.jit import Array
from starloom.spec.job import Spec

#: What each place along a weight's axis stands for.
Axis = list[Hashable]


def grow(
    stored: Mapping[str, Array], fresh: Mapping[str, Array], parent: Spec, child: Spec
) -> tuple[dict[str, Array], list[str]]:
    """The child's state, and the weights that nothing could be carried over to."""
    axes = list(zip(_axes(parent), _axes(child), strict=True))
    state, afresh = dict(fresh), []
    for name, new in fresh.items():
        old, is_weight = stored.get(name), name.startswith("model/")
        places = None if old is None or old.ndim != new.ndim else _places(old.shape, new.shape, axes)
        if old is None or places is None:
            afresh += [name.removeprefix("model/").rpartition(":")[0]] * is_weight
        elif old.shape == new.shape:
            state[name] = old
        else:
            state[name] = np.zeros_like(new) if is_weight else new.copy()
            state[name][np.ix_(*places)] = old
    return state, afresh


def _places(old: tuple[int, ...], new: tuple[int, ...], axes: list[tuple[Axis, Axis]]) -> list[Array] | None:
    """Where each old place is now, on every axis. What follows the features on one keeps its order."""
    found = []
    for was, now in zip(old, new, strict=True):
        fitting = [(a, b) for a, b in axes if was - len(a) == now - len(b) >= 0]
        if was == now:
            found.append(np.arange(was))
        elif fitting:
            before, after = max(fitting, key=lambda pair: len(pair[0]))
            place = {label: i for i, label in enumerate(after)}
            found.append(np.array([*(place[label] for label in before), *range(len(after), now)], int))
        else:
            return None
    return found


def _axes(spec: Spec) -> list[Axis]:
    """How the built-in models lay their inputs side by side. Of a user's own model, that is not known."""
    features, kind = spec.features, spec.model.kind
    ids = [feature for group in groups_of(spec) for feature in group.features]
    numbers: Axis = [(f.name, part) for part in ("scaled", "missing") for f in features.numeric]
    numbers += [(f.name, i) for f in features.vector for i in range(f.size)]
    fields: Axis = [
        (f.name, i)
        for f in ids
        if not (kind == "din" and f in features.sequence)
        for i in range(spec.dim_of(f))
    ]
    if kind == "din":
        fields += [(f.name, i) for f in features.sequence for i in range(2 * spec.dim_of(f))]
    if kind == "dlrm":
        # The bottom network's output stands among the ids as None, and their sum as "".
        width, bottom = max(map(spec.dim_of, ids)), [None] * bool(numbers)
        direct: Axis = [(source, i) for source in ["", *bottom] for i in range(width)]
        return [numbers, [*direct, *combinations([*(f.name for f in ids), *bottom], 2)]]
    return [numbers if kind == "lr" else fields + numbers] if spec.model.is_built_in else []
