"""Scales from values to percentages of a chart, with round numbers to mark them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

_LARGEST = 1e300  # so that the distance between two values is finite
_LOGARITHMIC_FROM = 1000  # times between the least and the greatest


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    marks: dict[float, str]
    """Each labelled value."""
    is_logarithmic: bool = False

    def place(self, value: float) -> float:
        value = math.log10(value) if self.is_logarithmic else value
        return round(100 * min(1, max(0, (value - self.low) / (self.high - self.low))), 1)


def value_axis(values: Iterable[float], *, is_percent: bool) -> Axis:
    """Logarithmic where a diverged run would flatten the others."""
    low, high = _extent(values)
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
    """From zero, with labels that count in `unit`."""
    most = most or unit
    marks = _multiples(max(least_step, _step(most / unit)), 0, most / unit)
    return Axis(0, most, {mark * unit: f"{mark:,.10g}" for mark in marks})


def _extent(values: Iterable[float]) -> tuple[float, float]:
    bounded = [min(_LARGEST, max(-_LARGEST, value)) for value in values]
    return min(bounded), max(bounded)


def _step(span: float) -> float:
    """1, 2 or 5 times a power of ten, that cuts the span into at most five."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 5)


def _multiples(step: float, low: float, high: float) -> list[float]:
    first, last = math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6)
    return [step * count for count in range(first, last + 1)]
