"""Draws a metric's curves against rounds, time and bytes: units, axes and points."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fedstride.report.comparison import Metric
from fedstride.report.reading import Cost, Run

Units = Sequence[tuple[float, str]]
"""Each unit's size and name, smallest first."""

TIME: Units = [(1e-3, "ms"), (1, "s"), (60, "min"), (3600, "h"), (86_400, "days")]
BYTES: Units = [(1, "B"), (1e3, "kB"), (1e6, "MB"), (1e9, "GB"), (1e12, "TB")]
_LARGEST = 1e300  # so that the distance between two values is finite
_LOGARITHMIC_FROM = 1000  # times between the least and the greatest
MOST_POINTS = 200


def unit_for(value: float, units: Units) -> tuple[float, str]:
    return next((unit for unit in reversed(units) if value >= unit[0]), units[0])


def duration(seconds: float) -> str:
    return _measured(seconds, TIME)


def size(count: float) -> str:
    return _measured(count, BYTES)


def _measured(value: float, units: Units) -> str:
    scale, name = unit_for(value, units)
    value /= scale
    return f"{value:,.0f} {name}" if value >= 100 else f"{value:.3g} {name}"


@dataclass(frozen=True)
class Axis:
    """A scale from values to percentages of a chart."""

    low: float
    high: float
    marks: dict[float, str]
    """Each labelled value."""
    is_logarithmic: bool = False

    def place(self, value: float) -> float:
        value = math.log10(value) if self.is_logarithmic else value
        return round(100 * min(1, max(0, (value - self.low) / (self.high - self.low))), 1)


def value_axis(values: Iterable[float], *, is_percent: bool) -> Axis:
    """An axis for these values. It is logarithmic where a diverged run would flatten the others."""
    bounded = [min(_LARGEST, max(-_LARGEST, value)) for value in values]
    low, high = min(bounded), max(bounded)
    if not is_percent and 0 < low < high / _LOGARITHMIC_FROM:
        low, high = math.log10(low), math.log10(high)
        powers = _multiples(max(1, _step(high - low)), low, high)
        return Axis(low, high, {10**power: f"{10**power:g}" for power in powers}, True)
    if high - low <= 1e-4 * abs(high) + 1e-100:  # flat, as far as labels could show
        margin = 0.05 * abs(high) + 1e-3
        low, high = (
            (max(0, low - margin), min(1, high + margin))
            if is_percent
            else (low - margin, high + margin)
        )
    step = _step(high - low)
    low, high = math.floor(low / step) * step, math.ceil(high / step) * step
    label = (lambda mark: f"{100 * mark:g}%") if is_percent else "{:g}".format
    return Axis(low, high, {mark: label(mark) for mark in _multiples(step, low, high)})


def cost_axis(most: float, unit: float = 1, least_step: float = 0) -> Axis:
    """An axis from zero, with labels that count in `unit`."""
    most = most or unit
    marks = _multiples(max(least_step, _step(most / unit)), 0, most / unit)
    return Axis(0, most, {mark * unit: f"{mark:,.10g}" for mark in marks})


def _step(span: float) -> float:
    """1, 2 or 5 times a power of ten, that cuts the span into at most five."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 5)


def _multiples(step: float, low: float, high: float) -> list[float]:
    first, last = math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6)
    return [step * count for count in range(first, last + 1)]


@dataclass(frozen=True)
class Chart:
    title: str
    axis: Axis
    lines: list[list[tuple[float, float]]]
    """For each run, its points in percent from the top left corner."""


@dataclass(frozen=True)
class Quality:
    metric: Metric
    axis: Axis
    charts: list[Chart]
    readouts: list[list[str]]
    """For each run, what to say of each of its points."""


def quality(metric: Metric, runs: Sequence[Run]) -> Quality:
    curves = [
        [(run.costs[number], value) for number, value in thinned(run.curves.get(metric.key, {}))]
        for run in runs
    ]
    points = [point for curve in curves for point in curve]
    vertical = value_axis((value for _, value in points), is_percent=metric.is_percent)
    charts = []
    for index, (title, axis) in enumerate(_cost_axes([cost for cost, _ in points])):
        lines = [
            [(axis.place(cost[index]), 100 - vertical.place(value)) for cost, value in curve]
            if index == 0 or not run.has_secret_draw
            else []
            for run, curve in zip(runs, curves, strict=True)
        ]
        if any(lines):
            charts.append(Chart(title, axis, lines))
    readouts = [[_readout(metric, *point) for point in curve] for curve in curves]
    return Quality(metric, vertical, charts, readouts)


def thinned(curve: dict[int, float]) -> list[tuple[int, float]]:
    """Keeps both ends and each stretch's extremes, so that no spike is smoothed away."""
    rounds = list(curve)
    if len(rounds) > MOST_POINTS:
        length = -(-2 * len(rounds) // MOST_POINTS)
        stretches = [rounds[start : start + length] for start in range(0, len(rounds), length)]
        extremes = {pick(each, key=curve.__getitem__) for each in stretches for pick in (min, max)}
        rounds = sorted({rounds[0], *extremes, rounds[-1]})
    return [(number, curve[number]) for number in rounds]


def _cost_axes(costs: Sequence[Cost]) -> list[tuple[str, Axis]]:
    """A title and an axis for each of a Cost's fields."""
    rounds, seconds, traffic = map(max, zip(*costs, strict=True))
    # Half, since 90 s reads better than 1.5 min.
    second, time_unit = unit_for(seconds / 2, TIME)
    byte, traffic_unit = unit_for(traffic, BYTES)
    return [
        ("By round", cost_axis(rounds, least_step=1)),
        (f"By time, in {time_unit}", cost_axis(seconds, second)),
        (f"By bytes sent both ways, in {traffic_unit}", cost_axis(traffic, byte)),
    ]


def _readout(metric: Metric, cost: Cost, value: float) -> str:
    spent = f", {duration(cost.seconds)}, {size(cost.bytes)}" if cost.seconds else ""
    return f"{metric.show(value)} at round {cost.round:,}{spent}"
