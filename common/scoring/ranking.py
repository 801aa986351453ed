"""AUROC, average precision and their curves, from histograms of the log-odds."""

import numpy as np

from fedstride.common.scoring.details import Point
from fedstride.common.scoring.estimates import Estimate, mean_of, wilson
from fedstride.common.scoring.grid import Grid
from fedstride.common.tensors.dtypes import Array

_CURVE_POINTS = 100


class Ranking:
    """The occupied bins of all columns, each column's from its highest log-odds down.

    The rows of one bin count as tied.
    """

    def __init__(self, histogram: Array, grid: Grid) -> None:
        self.columns = grid.columns
        self.bins = np.flatnonzero((histogram[:, 0] | histogram[:, 1]) != 0)[::-1]
        self.column = grid.edges[self.bins] >> 32
        self.negatives = histogram[:, 0][self.bins].astype(float)
        self.positives = histogram[:, 1][self.bins].astype(float)
        self.all_negatives = self.total(self.negatives)
        self.all_positives = self.total(self.positives)
        self.false = self._running(self.negatives)
        self.true = self._running(self.positives)
        """The positives in this bin and above it."""

    def total(self, values: Array) -> Array:
        """The sum over each column's bins."""
        return np.bincount(self.column, values, self.columns).astype(float)

    def defined(self, score: str) -> Array:
        """Which columns have the score."""
        return (self.all_positives > 0) & ((self.all_negatives > 0) | (score != "auroc"))

    def auroc(self) -> Estimate:
        """The chance that a positive outranks a negative, with DeLong's standard error."""
        positives, negatives = self.all_positives, self.all_negatives
        outranked = 1 - (self.false - self.negatives / 2) / negatives[self.column]
        outranking = (self.true - self.positives / 2) / positives[self.column]
        values = self.total(self.positives * outranked) / positives
        variances = np.zeros(self.columns)
        for counts, totals, placements in (
            (self.positives, positives, outranked),
            (self.negatives, negatives, outranking),
        ):
            squares = self.total(counts * (placements - values[self.column]) ** 2)
            # One more row, of the widest spread, since a class with few rows shows too little.
            variances += (squares + values * (1 - values)) / totals**2
        return self._mean("auroc", values, variances, np.minimum(positives, negatives), 0.5)

    def average_precision(self) -> Estimate:
        """The mean over positives of the precision at each, with the delta method's error."""
        positives = self.all_positives
        called = self.true + self.false
        precision = self.true / called
        values = self.total(self.positives * precision) / positives
        # One more row in a bin moves the precision of each positive in that bin and below it.
        gain = self._remaining(self.positives * (1 - precision) / called)
        loss = self._remaining(self.positives * precision / called)
        gain += precision - values[self.column]
        variances = self.total(self.positives * gain**2 + self.negatives * loss**2) / positives**2
        shares = np.where(positives > 0, positives / (positives + self.all_negatives), np.nan)
        return self._mean("average_precision", values, variances, positives, mean_of(shares))

    def roc(self) -> list[Point]:
        """The curve, or the columns' mean true positive rate at even steps."""
        kept = self.defined("auroc")
        if not kept.any():
            return []
        rows = kept[self.column]
        column = self.column[rows]
        x = np.stack([self.false - self.negatives, self.false], 1)[rows]
        y = np.stack([self.true - self.positives, self.true], 1)[rows]
        x, y = x / self.all_negatives[column, None], y / self.all_positives[column, None]
        if self.columns == 1:
            return _thinned(np.append(0, x[:, 1]), np.append(0, y[:, 1]))
        # Columns lie side by side, two units apart, so that one interpolation serves them all.
        steps = np.linspace(0, 1, _CURVE_POINTS - 1) ** 2  # closer where the curve is steep
        wanted = steps - 2 * np.flatnonzero(kept)[:, None]
        rates = np.interp(wanted, (x - 2 * column[:, None]).ravel(), y.ravel()).mean(0)
        return _points(np.append(0, steps), np.append(0, rates))

    def precision_recall(self) -> list[Point]:
        """The curve, or the columns' mean precision at even steps of recall."""
        rows = self.positives > 0
        if not rows.any():
            return []
        column = self.column[rows]
        recall = self.true[rows] / self.all_positives[column]
        precision = (self.true / (self.true + self.false))[rows]
        if self.columns == 1:
            return _thinned(np.append(0, recall), np.append(precision[0], precision))
        steps = np.linspace(0, 1, _CURVE_POINTS)
        wanted = steps - 2 * np.flatnonzero(self.all_positives)[:, None]
        reached = np.searchsorted(recall - 2 * column, wanted)
        return _points(steps, precision.take(reached, mode="clip").mean(0))

    def _running(self, values: Array) -> Array:
        """The sum over the bin and those above it in its column."""
        totals = self.total(values)
        earlier = totals.sum() - totals.cumsum()
        running: Array = values.cumsum() - earlier[self.column]
        return running

    def _remaining(self, values: Array) -> Array:
        """The sum over the bin and those below it in its column."""
        remaining: Array = self.total(values)[self.column] - self._running(values) + values
        return remaining

    def _mean(
        self, score: str, values: Array, variances: Array, trials: Array, no_skill: float
    ) -> Estimate:
        kept = self.defined(score)
        values = np.where(kept, values.clip(0, 1), np.nan)
        value = mean_of(values)
        interval = wilson(value, mean_of(np.sqrt(variances[kept])), mean_of(trials[kept]))
        return Estimate(value, interval, no_skill, values if self.columns > 1 else None)


def _thinned(x: Array, y: Array) -> list[Point]:
    """Some of a curve's points, evenly spaced along its length."""
    if len(x) <= _CURVE_POINTS:
        return _points(x, y)
    length = np.append(0, np.hypot(np.diff(x), np.diff(y)).cumsum())
    chosen = np.searchsorted(length, np.linspace(0, length[-1], _CURVE_POINTS))
    chosen = np.unique(chosen.clip(max=len(x) - 1))
    return _points(x[chosen], y[chosen])


def _points(x: Array, y: Array) -> list[Point]:
    x, y = np.nan_to_num([x, y]).clip(0, 1).round(4).tolist()
    return list(zip(x, y, strict=True))
