"""The geometry of line charts, which a template draws as SVG."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from starloom.spec.events import ScalarView

#: The plot's edges, in a picture of 420 by 190.
LEFT, RIGHT, TOP, BOTTOM = 52, 404, 8, 166
#: Scalars whose names differ only in one of these share a chart. Each keeps its colour in all charts.
_GROUPS = {"train": 0, "validation": 1, "scoring": 0, "parent": 2, "served": 3}
_MARKED_POINTS, _HOVERED_POINTS = 60, 60


def figure(value: float | None) -> str:
    """For reading, with four digits or the whole number."""
    if value is None:
        return "\u2013"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


class Line(NamedTuple):
    scalar: ScalarView
    label: str
    colour: int
    #: SVG paths: of the means, of the range about them, and of points that get a mark.
    means: str
    band: str
    marks: str
    #: The place, step and value of some points.
    hovers: list[tuple[float, float, int, float]]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: int
    stop: int

    @classmethod
    def over(cls, values: Sequence[float], start: int, stop: int, margin: float) -> "Axis":
        low, high = (max(-1e300, min(1e300, pick(values, default=0))) for pick in (min, max))
        is_flat = high - low <= max(1e-9 * abs(high), 1e-300)
        room = (abs(high) / 20 if abs(high) > 1e-290 else 1) if is_flat else (high - low) * margin
        return cls(low - room, high + room, start, stop)

    def place(self, value: float) -> float:
        share = min(1, max(0, (value - self.low) / (self.high - self.low)))
        return round(self.start + share * (self.stop - self.start), 1)

    def ticks(self, least: float = 0) -> list[tuple[float, str]]:
        """At round values, no closer than `least`."""
        rough = max((self.high - self.low) / 7, least)
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(power * n for n in (1, 2, 5, 10) if power * n >= rough)
        values = [n * gap for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]
        return [(self.place(value), _tick(value)) for value in values]


class Chart(NamedTuple):
    title: str
    x: Axis
    y: Axis
    lines: list[Line]


def charts_of(scalars: Iterable[ScalarView]) -> list[Chart]:
    grouped: dict[str, list[tuple[str, ScalarView]]] = defaultdict(list)
    for scalar in scalars:
        group, _, rest = scalar.name.partition("/")
        label, title = (group, rest) if group in _GROUPS and rest else ("", scalar.name)
        grouped[title].append((label, scalar))
    return [_chart(title, members) for title, members in grouped.items()]


def _chart(title: str, members: list[tuple[str, ScalarView]]) -> Chart:
    values = [value for _, scalar in members for value in (*scalar.lows, *scalar.highs) if value is not None]
    x = Axis.over([step for _, scalar in members for step in scalar.steps], LEFT, RIGHT, 0.02)
    y = Axis.over(values, BOTTOM, TOP, 0.06)
    spare = 3 if any(label == "train" for label, _ in members) else 0
    return Chart(
        title, x, y, [_line(scalar, label, _GROUPS.get(label, spare), x, y) for label, scalar in members]
    )


def _line(scalar: ScalarView, label: str, colour: int, x: Axis, y: Axis) -> Line:
    means, band, marks, drawn = [], [], [], []
    is_sparse = len(scalar.steps) <= _MARKED_POINTS
    runs = zip(scalar.attempts, scalar.steps, scalar.means, scalar.lows, scalar.highs, strict=True)
    # A line breaks between attempts, and where a value is not finite.
    for (_, is_finite), some in groupby(runs, lambda run: (run[0], run[2] is not None)):
        if not is_finite:
            continue
        points = [(x.place(step), y.place(mean), step, mean, low, high) for _, step, mean, low, high in some]  # type: ignore[arg-type]
        places = [f"{point[0]},{point[1]}" for point in points]
        means.append(f"M{' '.join(places)}")
        marks += [f"M{place}h0" for place in places] if is_sparse or len(places) == 1 else []
        if scalar.count > len(scalar.steps):
            edge = [(p[0], p[4]) for p in points] + [(p[0], p[5]) for p in reversed(points)]
            band.append(f"M{' '.join(f'{across},{y.place(value or 0)}' for across, value in edge)}Z")
        drawn += [point[:4] for point in points]
    hovers = drawn[:: -math.ceil(len(drawn) / _HOVERED_POINTS) or 1]
    return Line(scalar, label, colour, "".join(means), "".join(band), "".join(marks), hovers)  # type: ignore[arg-type]


def _tick(value: float) -> str:
    for size, suffix in ((1e12, None), (1e9, "G"), (1e6, "M"), (1e4, "k")):
        if abs(value) >= size:
            return f"{value / (1e3 if suffix == 'k' else size):.5g}{suffix}" if suffix else f"{value:.3g}"
    return f"{value:.5g}"
