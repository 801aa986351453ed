"""The tallies of predicted probabilities, and the Brier score and calibration that they give."""

import math

import numpy as np

from fedstride.common.scoring import wide
from fedstride.common.scoring.estimates import Estimate, wilson
from fedstride.common.scoring.grid import Grid
from fedstride.common.scoring.tally import CALIBRATION_BINS, Kind
from fedstride.common.tensors.dtypes import Array

_FAR = np.float32(-20)  # exp() of less adds nothing to 1, and its powers would be slow subnormals


class Probabilities:
    """Histograms of the log-odds, calibration bins and Brier sums.

    Logits are finite float32, with a row for each column.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._histogram = np.zeros(2 * grid.bins, np.int64)
        self._calibration = np.zeros(2 * CALIBRATION_BINS, np.int64)
        self._confidence = np.zeros(CALIBRATION_BINS)
        self._brier = np.zeros(2)

    def add_labels(self, logits: Array, truth: Array, known: Array | None) -> None:
        """Rows in which each column is true or false by itself."""
        cells = self._grid.bins_of(logits)
        cells += cells
        cells += truth
        if known is not None:
            cells, logits, truth = cells[known], logits[known], truth[known]
        probability = 1 / (1 + np.exp(-logits.ravel().clip(_FAR, -_FAR)))
        self._add(cells, probability, truth.ravel(), np.square(probability - truth.ravel()))

    def add_classes(self, logits: Array, labels: Array, predicted: Array) -> None:
        """Rows that each have one class. Calibration is that of the predicted class."""
        rows = np.arange(len(labels))
        top, true = predicted * len(rows) + rows, labels * len(rows) + rows
        # Work relative to the runner-up, so that the top class's log-odds do not saturate.
        odds = logits.copy()
        largest = odds.take(top)
        odds.ravel()[top] = -np.inf
        second = odds.max(0)
        odds -= second
        weights = np.exp(np.maximum(odds, _FAR))
        weights.ravel()[top] = 0
        rest = weights.sum(0)
        lead = largest - second
        scale = np.exp(np.maximum(-lead, _FAR))
        weights *= scale  # now the top class has weight 1
        total = 1 + rest * scale
        odds -= lead
        odds -= np.log(total - weights)
        odds.ravel()[top] = lead - np.log(rest)
        cells = self._grid.bins_of(odds)
        cells += cells
        cells.ravel()[true] += 1
        weights.ravel()[top] = 1
        weights.ravel()[true] -= total
        brier = np.einsum("ij,ij->j", weights, weights) / total**2
        self._add(cells, 1 / total, labels == predicted, brier)

    def _add(self, cells: Array, probability: Array, came_true: Array, brier: Array) -> None:
        np.add.at(self._histogram, cells.ravel(), 1)
        # A bin holds its upper end, as in scikit-learn.
        bins = np.ceil(probability * CALIBRATION_BINS).astype(np.intp)
        bins -= 1
        self._confidence += np.bincount(bins, probability, CALIBRATION_BINS)
        bins += bins
        bins += came_true
        self._calibration += np.bincount(bins, minlength=2 * CALIBRATION_BINS)
        self._brier += float(brier.sum()), float(np.square(brier).sum())

    def parts(self) -> dict[str, Array | int]:
        return {
            "histogram": self._histogram,
            "calibration": self._calibration,
            "confidence": wide.encode(self._confidence),
            "brier": wide.encode(self._brier),
        }


def brier_score(kind: Kind, counts: Array, sums: Array) -> Estimate:
    """The mean squared error of the probabilities. Over many classes it is summed, up to 2."""
    rows = counts.sum(1)
    positives = counts[:, 0] + counts[:, 2]
    cells, largest = (rows[0], 2) if kind == "classes" else (rows.sum(), 1)
    value, square = wide.decode_floats(sums) / cells
    # The labels of one example may be correlated, so together they count as one trial.
    error = np.sqrt(np.maximum(square - value**2, 0) / rows.max())
    ends = wilson(float(value / largest), float(error / largest), float(rows.max()))
    no_skill = np.nansum(positives * (1 - positives / rows)) / cells
    interval = (largest * ends[0], largest * ends[1]) if ends else None
    return Estimate(float(value), interval, float(no_skill))


def calibration(outcomes: Array, sums: Array) -> tuple[Estimate, list[tuple[float, float, int]]]:
    """The expected calibration error, and the curve's occupied bins."""
    counts = outcomes.sum(1, dtype=float)
    expected = wide.decode_floats(sums)
    error = np.abs(expected - outcomes[:, 1]).sum() / counts.sum() if counts.any() else math.nan
    curve = [
        (round(float(predicted / count), 4), round(float(true / count), 4), int(count))
        for predicted, true, count in zip(expected, outcomes[:, 1], counts, strict=True)
        if count
    ]
    return Estimate(float(error)), curve
