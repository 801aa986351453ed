"""A score with its standard error, and the 95% intervals that follow from it."""

import math
from typing import NamedTuple

import numpy as np

from fedstride.common.scoring.details import Point
from fedstride.common.tensors.dtypes import Array

_Z = 1.959964


class Estimate(NamedTuple):
    value: float
    interval: Point | None = None
    no_skill: float = math.nan
    by_class: Array | None = None
    """NaN for a class that the mean leaves out."""


def mean_of(values: Array) -> float:
    """The mean of the values that are not NaN, or NaN if there are none.

    The mean of standard errors bounds the standard error of a mean, whatever the correlations.
    """
    kept = values[~np.isnan(values)]
    return float(kept.sum() / len(kept)) if len(kept) else math.nan


def wilson(value: float, error: float, count: float) -> Point | None:
    """The Wilson interval of a score in 0..1, for the number of trials that has this error.

    A perfect score has no measurable error, so it takes `count` trials instead.
    """
    if not (0 <= value <= 1 and count > 0):
        return None
    spread = value * (1 - value)
    trials = spread / error**2 if spread > 1e-12 and 1e-12 < error < 1e12 else count
    weight = _Z**2 / trials
    centre = (value + weight / 2) / (1 + weight)
    half = math.sqrt(weight * spread + weight**2 / 4) / (1 + weight)
    return max(0.0, min(value, centre - half)), min(1.0, max(value, centre + half))


def log_interval(value: float, error: float, count: float) -> Point | None:
    """The interval of a positive score, symmetric in its logarithm, with Student's quantile."""
    if not (value > 0 and count > 2 and 0 <= error < 10 * value):
        return None
    quantile = _Z + 2.372 / (count - 1) + 2.823 / (count - 1) ** 2  # its series in 1/freedom
    factor = math.exp(quantile * error / value)
    return value / factor, value * factor
