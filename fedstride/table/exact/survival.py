"""Harrell's C-index and Kaplan-Meier curves: a site's counts, and what their sums come to."""

import math
from itertools import pairwise
from statistics import NormalDist

import numpy as np

from fedstride.common.analysis.questions import Sums
from fedstride.common.tensors.dtypes import Array
from fedstride.table.exact.likelihood import Cases
from fedstride.table.exact.results import Curve

_MOST_BINS = 100


def concordance(cases: Cases, risks: Array) -> Array:
    """Pairs in which one row has its event first, and how many of them the risks put in order."""
    order = np.lexsort((cases.labels, -cases.times))  # at one time, the censored outlast an event
    times, is_event = -cases.times[order], cases.labels[order] == 1
    ranks = np.unique(risks[order], return_inverse=True)[1]
    first_tied = np.flatnonzero(is_event)[np.searchsorted(times[is_event], times[is_event])]
    lower, equal = _lower_and_equal(ranks, first_tied, ranks[is_event])
    return np.array([first_tied.sum(), lower + equal / 2])


def _lower_and_equal(ranks: Array, ends: Array, bounds: Array) -> tuple[int, int]:
    """How many of each ranks[:end] lie below its bound, and at it: a wavelet matrix, bit by bit."""
    starts, lower = np.zeros_like(ends), 0
    for bit in reversed(range(int(ranks.max(initial=0)).bit_length())):
        is_zero, is_above = (ranks >> bit) & 1 == 0, (bounds >> bit) & 1 == 1
        zeros = np.append(0, is_zero.cumsum())
        lower += int((zeros[ends] - zeros[starts])[is_above].sum())
        starts, ends = (
            np.where(is_above, zeros[-1] + each - zeros[each], zeros[each])
            for each in (starts, ends)
        )
        ranks = np.append(ranks[is_zero], ranks[~is_zero])
    return lower, int((ends - starts).sum())


def bin_ends(latest: float) -> list[float]:
    """Even, round times, of which the last reaches `latest`."""
    rough = (latest := latest if latest > 0 else 1) / _MOST_BINS
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(each * unit for each in (1, 2, 5, 10) if each * unit >= rough)
    return [float(f"{at * step:.15g}") for at in range(1, math.ceil(latest / step) + 1)]


def binned(cases: Cases, ends: list[float], floor: int) -> Sums:
    """Events and censorings by bin. Each count is 0, or of at least `floor` people."""
    bins = np.searchsorted(ends, cases.times)
    is_event = (cases.labels == 1) & (bins < len(ends))  # later rows are censored at the last end
    events, censored = (
        _merged(bins[rows].clip(max=len(ends) - 1), cases.persons[rows], len(ends), floor)
        for rows in (is_event, ~is_event)
    )
    is_withheld = is_event.any() and not events.any()  # its censorings alone would lift the curve
    return {"events": events, "censored": censored * (not is_withheld)}


def _merged(bins: Array, persons: Array, size: int, floor: int) -> Array:
    """Joins neighbouring bins until they reach the floor, and counts each run in its median bin."""
    order = np.argsort(bins, kind="stable")
    bins, persons, cuts = bins[order], persons[order], [0]
    for end in np.bincount(bins).cumsum().tolist():
        if len(np.unique(persons[cuts[-1] : end])) >= floor:
            cuts.append(end)
    counts = np.zeros(size, int)
    cuts[-1] = len(bins)  # the rest joins the last run
    for start, end in pairwise(cuts):
        counts[bins[(start + end - 1) // 2]] += end - start
    return counts


def kaplan_meier(ends: list[float], counts: Sums) -> Curve | None:
    """The product-limit estimate, with every time taken as its bin's end. None if empty."""
    at_risk = (counts["events"] + counts["censored"])[::-1].cumsum()[::-1]
    if not (length := np.count_nonzero(at_risk)):
        return None
    at_risk, events = at_risk[:length], counts["events"][:length]
    survival = (1 - events / at_risk).cumprod()
    with np.errstate(divide="ignore", invalid="ignore"):  # where it is 1 or 0, and has no interval
        greenwood = (events / at_risk / (at_risk - events)).cumsum()
        power = np.exp(NormalDist().inv_cdf(0.975) * np.sqrt(greenwood) / -np.log(survival))
    power = np.where(np.isfinite(power), power, 1)
    return Curve(
        times=ends[:length],
        at_risk=at_risk.tolist(),
        events=events.tolist(),
        survival=survival.tolist(),
        low=(survival**power).tolist(),
        high=(survival ** (1 / power)).tolist(),
    )
