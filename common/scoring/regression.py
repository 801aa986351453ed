"""Regression scores, and the moments of targets y and errors e that they come from."""

import math
from fractions import Fraction

import numpy as np

from fedstride.common.scoring import wide
from fedstride.common.scoring.estimates import Estimate, log_interval, mean_of
from fedstride.common.scoring.tally import MOMENTS
from fedstride.common.tensors.dtypes import Array

_CONSTANT = Fraction(1, 2**240)  # a variance this small is the fixed point's rounding


class Moments:
    """Each column's sums of y, y², y³, y⁴, e², y·e², y²·e², e⁴ and |e|.

    They are summed around the column's first target and then shifted to zero exactly, so that a
    large mean does not cancel a small variance.
    """

    def __init__(self, columns: int) -> None:
        self._rows = np.zeros(columns, np.int64)
        self._pivots = np.zeros(columns)
        self._sums = np.zeros((MOMENTS, columns))

    @np.errstate(all="ignore")
    def add(self, outputs: Array, targets: Array) -> None:
        """Both are float64, with a row for each column. NaN targets are skipped."""
        known = ~np.isnan(targets)
        if not self._rows.all():
            first = targets[np.arange(len(targets)), known.argmax(1)]
            self._pivots = np.where((self._rows == 0) & known.any(1), first, self._pivots)
        y, e = targets - self._pivots[:, None], np.abs(outputs - targets)
        if known.all():
            self._rows += known.shape[1]
        else:
            self._rows += known.sum(1)
            y[~known] = e[~known] = 0
        y2, e2 = y * y, e * e
        self._sums += [
            *(y.sum(1), y2.sum(1), _dot(y2, y), _dot(y2, y2)),
            *(e2.sum(1), _dot(y, e2), _dot(y2, e2), _dot(e2, e2), e.sum(1)),
        ]

    def parts(self) -> dict[str, Array | int]:
        sums: list[Fraction] = []
        finite = bool(np.isfinite(self._sums).all() and np.isfinite(self._pivots).all())
        if finite:
            for rows, pivot, column in zip(self._rows, self._pivots, self._sums.T, strict=True):
                sums += _shifted(int(rows), [Fraction(x) for x in column], Fraction(pivot))
        if not finite or max(map(abs, sums)) > wide.LARGEST:
            finite, sums = False, [Fraction(0)] * self._sums.size
        return {"rows": self._rows, "moments": wide.encode(sums), "not_finite": int(not finite)}


def regression_scores(rows: Array, moments: Array) -> dict[str, Estimate]:
    """Every regression score, as a mean over the columns."""
    means = np.full((MOMENTS, len(rows)), np.nan)
    for column in np.flatnonzero(rows):
        count, sums = int(rows[column]), wide.decode(moments[column])
        centred = _shifted(count, sums, -sums[0] / count)
        if centred[1] < _CONSTANT:
            centred[1] = Fraction(0)
        means[:, column] = [float(x / count) if abs(x) < 2**500 else math.nan for x in centred]
    _, y2, _, y4, e2, _, y2e2, e4, e1 = means

    def estimate(values: Array, variances: Array, no_skill: float) -> Estimate:
        kept = ~np.isnan(values)
        errors = np.nan_to_num(np.sqrt(variances.clip(0) / (rows - 1)), nan=0, posinf=np.inf)
        value = mean_of(values)
        interval = log_interval(value, mean_of(errors[kept]), mean_of(rows[kept].astype(float)))
        return Estimate(value, interval, no_skill, values if len(rows) > 1 else None)

    ratio = np.where(y2 > 0, e2 / y2, np.nan)
    unexplained = estimate(ratio, (e4 - 2 * ratio * y2e2 + ratio**2 * y4) / y2**2, 1)
    ends = unexplained.interval
    return {
        "mse": estimate(e2, e4 - e2**2, mean_of(y2)),
        "rmse": estimate(np.sqrt(e2), (e4 - e2**2) / (4 * e2), mean_of(np.sqrt(y2))),
        "mae": estimate(e1, e2 - e1**2, math.nan),  # the best constant is the unknown median
        "r2": Estimate(
            1 - unexplained.value,
            (1 - ends[1], 1 - ends[0]) if ends else None,
            0.0,
            1 - ratio if len(rows) > 1 else None,
        ),
    }


def _dot(left: Array, right: Array) -> Array:
    products: Array = np.einsum("ij,ij->i", left, right)
    return products


def _shifted(count: int, sums: list[Fraction], by: Fraction) -> list[Fraction]:
    """The sums after `by` is added to every y."""
    y, y2, y3, y4, e2, ye2, y2e2, e4, e1 = sums
    return [
        y + by * count,
        y2 + by * (2 * y + by * count),
        y3 + by * (3 * y2 + by * (3 * y + by * count)),
        y4 + by * (4 * y3 + by * (6 * y2 + by * (4 * y + by * count))),
        e2,
        ye2 + by * e2,
        y2e2 + by * (2 * ye2 + by * e2),
        e4,
        e1,
    ]
