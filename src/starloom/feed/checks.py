"""Measuring a partition, and comparing it with recent ones so that a broken one never becomes a parent."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import median

import numpy as np
import pyarrow as pa

from starloom.feed.decoding import LABELS, Decoder
from starloom.feed.keys import MISSING
from starloom.feed.layout import NUMBERS, VECTORS, groups_of
from starloom.spec.job import Spec
from starloom.spec.lineage import Checks, Profile
from starloom.training.source import Source

#: A rate is off only if chance would not explain it: by this many standard errors.
_SIGMAS = 4


def profile_of(spec: Spec, source: Source, hours: float) -> Profile:
    """Call on every worker."""
    decoder, groups, features = Decoder(spec, "train"), groups_of(spec), spec.features

    def count(batch: pa.RecordBatch) -> list[float]:
        rows = decoder(batch)
        columns = [rows[LABELS]]
        for group in groups:
            ids = rows[group.name]
            columns.append(
                np.diff(ids.offsets)[:, None] == 0 if isinstance(ids, pa.Array) else ids == MISSING
            )
        columns.append(np.isnan(rows[NUMBERS]))
        if features.vector:
            starts = np.cumsum([0, *(feature.size for feature in features.vector[:-1])])
            columns.append(~np.logical_or.reduceat(rows[VECTORS] != 0, starts, axis=1))
        return [float(total) for column in columns for total in column.sum(axis=0, dtype=np.float64)]

    rates = (np.sum(source.survey(decoder.columns, count), axis=0) / source.rows).tolist()
    inputs = [
        *(feature for group in groups for feature in group.features),
        *features.numeric,
        *features.vector,
    ]
    labels = zip(spec.losses.items(), rates, strict=False)
    return Profile(
        rows=source.rows,
        hours=hours,
        label_rates={label: rate for (label, loss), rate in labels if loss.kind == "binary"},
        null_rates={f.name: rate for f, rate in zip(inputs, rates[len(spec.losses) :], strict=True)},
    )


def objections(checks: Checks, profile: Profile, recent: Sequence[Profile]) -> Iterator[str]:
    """`recent` has the latest first."""
    if (
        checks.rows
        and (
            usual := _unlike(
                [p.rows / p.hours * profile.hours for p in recent], _factor_off(profile.rows, checks.rows)
            )
        )
        is not None
    ):
        yield f"it has {profile.rows:,} rows, where {usual:,.0f} are usual (checks.rows)"
    for label, rate in profile.label_rates.items() if checks.label_rate else ():
        past = [p.label_rates[label] for p in recent if label in p.label_rates]
        usual = _unlike(past, _factor_off(rate, checks.label_rate or 0))
        if usual is not None and _is_significant(rate, usual, profile.rows):
            yield f'{rate:.2%} of "{label}" is positive, where {usual:.2%} is usual (checks.label_rate)'
    for name, rate in profile.null_rates.items() if checks.nulls else ():
        past = [p.null_rates[name] for p in recent if name in p.null_rates]
        usual = _unlike(past, (rate - (checks.nulls or 0)).__gt__)
        if usual is not None and _is_significant(rate, usual, profile.rows):
            yield f'{rate:.1%} of "{name}" is missing, where {usual:.1%} is usual (checks.nulls)'


def _unlike(past: Sequence[float], is_off: Callable[[float], bool]) -> float | None:
    """The usual value, if a partition is off from it and from the last, which may have been let in."""
    return median(past) if past and is_off(median(past)) and is_off(past[0]) else None


def _factor_off(value: float, factor: float) -> Callable[[float], bool]:
    return lambda other: value > other * factor or other > value * factor


def _is_significant(rate: float, usual: float, rows: int) -> bool:
    return abs(rate - usual) > _SIGMAS * math.sqrt(max(usual * (1 - usual), 1 / rows) / rows)
