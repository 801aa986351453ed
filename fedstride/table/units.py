"""Tells two units in one column from sites that honestly differ, by the pooled magnitudes.

Another unit moves the logarithms of the values and keeps their spread, so the pooled logarithms
form two alike groups, far apart. Cutting one population in two, as a split by age does, leaves the
parts' means at most about 3.5 of their deviations apart.
"""

import math
import re
from typing import NamedTuple

import numpy as np

from fedstride.common.analysis.columns import BINS, ROUGH
from fedstride.common.tensors.dtypes import Array

FEWEST = 10  # values in a group
_APART = 3.6  # deviations between the groups' logarithms
_VAST, _VAST_APART = 30, 2.9  # a factor that needs less, as a bell's halves are only 2.7 apart
_LEAST_FACTOR = 1.8
_MODEST = 8  # a smaller factor, such as pounds to kilograms, shows only in a narrow column
_NARROW = 0.27
_ALIKE = 2.5  # the ratio of the groups' deviations
_LEAST_SPREAD = 0.04  # about half a bin
_AGE = re.compile(r"(.*[\W_])?age([\W_].*)?", re.IGNORECASE)
_LOGS = np.log(ROUGH.value(np.arange(BINS // 2 + 1, BINS) + 0.5))


class Cut(NamedTuple):
    at: float
    low: float
    """The usual magnitude below the cut."""
    high: float


def magnitudes(values: Array) -> Array:
    """A histogram of the values' magnitudes that is even in their logarithm, without zeros."""
    return ROUGH.histogram(np.abs(values))[BINS // 2 + 1 :]


def find_cut(name: str, counts: Array) -> Cut | None:
    """The magnitude that parts the pooled values into what look like two units, if any does."""
    logs, counts = _LOGS[counts > 0], counts[counts > 0]
    sums = np.array([counts, counts * logs, counts * logs**2]).cumsum(1)
    lower, upper = sums[:, :-1], sums[:, -1:] - sums[:, :-1]
    (low, low_spread), (high, high_spread) = _moments(lower), _moments(upper)
    factor, spread = np.exp(high - low), np.maximum(low_spread, high_spread)
    distance = (high - low) / spread
    is_unit = (
        (np.minimum(lower[0], upper[0]) >= FEWEST)
        & (distance > np.where(factor >= _VAST, _VAST_APART, _APART))
        & (factor >= (_MODEST if _AGE.fullmatch(name) else _LEAST_FACTOR))
        & ((factor >= _MODEST) | (spread <= _NARROW))
        & (high_spread / low_spread < _ALIKE)
        & (low_spread / high_spread < np.minimum(_ALIKE, np.sqrt(factor)))  # or it is a shift
    )
    if not is_unit.any():
        return None
    at = int(np.where(is_unit, distance, 0).argmax())
    return Cut(math.exp(logs[at : at + 2].mean()), math.exp(low[at]), math.exp(high[at]))


def _moments(sums: Array) -> tuple[Array, Array]:
    mean = sums[1] / sums[0]
    return mean, np.sqrt(np.maximum(sums[2] / sums[0] - mean**2, _LEAST_SPREAD**2))
