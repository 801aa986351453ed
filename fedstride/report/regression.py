"""An exact model's coefficients as a forest plot, and its Kaplan-Meier curves."""

import math
from dataclasses import dataclass

from fedstride.report.charts import Axis, cost_axis, value_axis
from fedstride.report.results import Estimate
from fedstride.table.exact.results import RATIOS, Curve, Results

MOST_CURVES = 7  # of sites, each in a colour of its own
_WIDEST = 4  # powers of ten on either side of a ratio of 1
_NAMES = {"linear": "Linear", "logistic": "Logistic", "poisson": "Poisson", "cox": "Cox"}


@dataclass(frozen=True)
class Term:
    name: str
    value: str
    interval: str
    p: str
    drawn: Estimate | None
    """On the forest's axis. The intercept is not drawn."""


@dataclass(frozen=True)
class Forest:
    title: str
    measure: str
    axis: Axis
    terms: list[Term]


def forest(fit: Results) -> Forest:
    """Ratios are drawn by their logarithms, which are the coefficients."""
    is_ratio, first = fit.model in RATIOS, int(fit.model != "cox")
    terms = []
    for at, each in enumerate(fit.coefficients):
        shown = each.ratios if is_ratio else [each.estimate, each.low, each.high]
        value, low, high = _distinct(shown)
        p = "<0.001" if each.p < 0.001 else f"{each.p:.3f}"
        drawn = Estimate(each.estimate, (each.low, each.high)) if at >= first else None
        terms.append(Term(each.term, value, f"{low} to {high}", p, drawn))
    ends = [0.0, *(end for each in fit.coefficients[first:] for end in (each.low, each.high))]
    axis = _ratio_axis(min(ends), max(ends)) if is_ratio else value_axis(ends, is_percent=False)
    measure = RATIOS.get(fit.model, "estimate").replace("_", " ")
    return Forest(f"{_NAMES[fit.model]} regression of {fit.label}", measure, axis, terms)


def _distinct(values: list[float]) -> list[str]:
    """Three digits, or as many as tell an estimate from the ends of its interval."""
    digits = next((n for n in range(3, 9) if len({f"{x:.{n}g}" for x in values}) == 3), 3)
    return [
        f"{x:,.0f}" if 10 ** (digits - 1) <= abs(x) < 1e9 else f"{x:#.{digits}g}" for x in values
    ]


def _ratio_axis(low: float, high: float) -> Axis:
    reach = _WIDEST * math.log(10)
    low, high = max(-reach, min(low, -0.05)), min(reach, max(high, 0.05))
    bases = 1.02, 1.05, 1.1, 1.25, 1.5, 2, 4, 10, 100
    base = next(each for each in bases if (high - low) / math.log(each) <= 4 or each == 100)
    step = math.log(base)
    powers = range(math.ceil(low / step), math.floor(high / step) + 1)
    return Axis(low, high, {power * step: f"{base**power:.3g}" for power in powers})


@dataclass(frozen=True)
class Survival:
    """Points are in percent from the top left corner."""

    axis: Axis
    pooled: list[tuple[float, float]]
    band: list[tuple[float, float]]
    sites: dict[str, list[tuple[float, float]]]
    at_risk: dict[float, int]
    """By place on the axis: those whose binned time is later."""


def survival(fit: Results) -> Survival | None:
    if not (curve := fit.kaplan_meier):
        return None
    axis = cost_axis(curve.times[-1])
    sites = fit.kaplan_meier_by_site if 1 < len(fit.kaplan_meier_by_site) <= MOST_CURVES else {}
    at_risk = {
        axis.place(mark): later[0]
        for mark in axis.marks
        if (later := [n for n, end in zip(curve.at_risk, curve.times, strict=True) if end > mark])
    }
    return Survival(
        axis,
        _steps(axis, curve, curve.survival),
        _steps(axis, curve, curve.high) + _steps(axis, curve, curve.low)[::-1],
        {name: _steps(axis, own, own.survival) for name, own in sites.items()},
        at_risk,
    )


def _steps(axis: Axis, curve: Curve, heights: list[float]) -> list[tuple[float, float]]:
    points = [(0.0, 0.0)]
    for time, height in zip(curve.times, heights, strict=True):
        x = axis.place(time)
        points += [(x, points[-1][1]), (x, round(100 - 100 * height, 1))]
    return points
