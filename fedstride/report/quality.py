"""A metric's curves against rounds, time and bytes."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedstride.report import units
from fedstride.report.axes import Axis, cost_axis, value_axis
from fedstride.report.metrics import Metric
from fedstride.report.reading import Cost, Run

MOST_POINTS = 200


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
    """In the order of a Cost's fields."""
    rounds, seconds, traffic = map(max, zip(*costs, strict=True))
    # Half, since 90 s reads better than 1.5 min.
    second, time_unit = units.unit_for(seconds / 2, units.TIME)
    byte, traffic_unit = units.unit_for(traffic, units.BYTES)
    return [
        ("By round", cost_axis(rounds, least_step=1)),
        (f"By time, in {time_unit}", cost_axis(seconds, second)),
        (f"By bytes sent both ways, in {traffic_unit}", cost_axis(traffic, byte)),
    ]


def _readout(metric: Metric, cost: Cost, value: float) -> str:
    spent = f", {units.duration(cost.seconds)}, {units.size(cost.bytes)}" if cost.seconds else ""
    return f"{metric.show(value)} at round {cost.round:,}{spent}"
