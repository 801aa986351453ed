"""Numbers as people read them."""

from collections.abc import Sequence

Units = Sequence[tuple[float, str]]
"""Each unit's size and name, smallest first."""

TIME: Units = [(1e-3, "ms"), (1, "s"), (60, "min"), (3600, "h"), (86_400, "days")]
BYTES: Units = [(1, "B"), (1e3, "kB"), (1e6, "MB"), (1e9, "GB"), (1e12, "TB")]


def unit_for(value: float, units: Units) -> tuple[float, str]:
    return next((unit for unit in reversed(units) if value >= unit[0]), units[0])


def duration(seconds: float) -> str:
    return _measured(seconds, TIME)


def size(count: float) -> str:
    return _measured(count, BYTES)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def _measured(value: float, units: Units) -> str:
    scale, name = unit_for(value, units)
    value /= scale
    return f"{value:,.0f} {name}" if value >= 100 else f"{value:.3g} {name}"
