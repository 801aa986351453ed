"""Scores of the predicted classes, from the true and false positives and negatives."""

import math

import numpy as np

from fedstride.common.scoring.estimates import Estimate, mean_of, wilson
from fedstride.common.scoring.tally import Kind
from fedstride.common.tensors.dtypes import Array

# Each score's numerator and denominator, as weights of TP, FP, FN and TN.
_RATIOS = {
    "accuracy": ((1, 0, 0, 1), (1, 1, 1, 1)),
    "precision": ((1, 0, 0, 0), (1, 1, 0, 0)),
    "recall": ((1, 0, 0, 0), (1, 0, 1, 0)),
    "specificity": ((0, 0, 0, 1), (0, 1, 0, 1)),
    "f1": ((2, 0, 0, 0), (2, 1, 1, 0)),
    "dice": ((2, 0, 0, 0), (2, 1, 1, 0)),
    "iou": ((1, 0, 0, 0), (1, 1, 1, 0)),
}


def decision_score(score: str, kind: Kind, counts: Array, confusion: Array | None) -> Estimate:
    """The score from `counts`, which has TP, FP, FN and TN for each column as floats."""
    if score == "accuracy" and kind == "classes":
        rows = float(counts[0].sum())
        value = float(counts[:, 0].sum() / rows)
        largest = (counts[:, 0] + counts[:, 2]).max()
        return Estimate(value, wilson(value, math.nan, rows), float(largest / rows))
    values, slopes, trials = _by_column(score, kind, counts)
    kept = ~np.isnan(values)
    if not kept.any():
        return Estimate(math.nan)
    slopes = np.where(kept[:, None], np.nan_to_num(slopes, posinf=0, neginf=0), 0)
    if confusion is None:
        error = float(np.sqrt((counts * slopes**2).sum(1)).sum() / kept.sum())
    else:
        error = _error_of_sum(slopes, confusion) / int(kept.sum())
    value = mean_of(values)
    interval = wilson(value, error, float(trials[kept].mean()))
    no_skill = _no_skill(score, kind, counts[kept])
    return Estimate(value, interval, no_skill, None if kind == "binary" else values)


def _by_column(score: str, kind: Kind, counts: Array) -> tuple[Array, Array, Array]:
    """Each column's score or NaN, its derivatives by the four counts, and its number of trials."""
    if score == "balanced_accuracy":
        recall = _ratio("recall", counts)
        if kind == "classes":
            return recall
        other = _ratio("specificity", counts)
        trials = 2 * np.minimum(recall[2], other[2])
        return (recall[0] + other[0]) / 2, (recall[1] + other[1]) / 2, trials
    values, slopes, trials = _ratio(score, counts)
    present = counts[:, :3].sum(1) > 0  # as a target or as a prediction
    if score == "precision" or (score == "recall" and kind != "binary"):
        values = np.where(present, np.nan_to_num(values), np.nan)  # scikit-learn's 0 for 0/0
    elif score == "specificity" and kind == "classes":
        values = np.where(present, values, np.nan)
    return values, slopes, trials


def _ratio(score: str, counts: Array) -> tuple[Array, Array, Array]:
    above, below = np.array(_RATIOS[score], float)
    denominators = counts @ below
    values = counts @ above / denominators
    slopes = (above - values[:, None] * below) / denominators[:, None]
    return values, slopes, counts @ np.sign(below)


def _error_of_sum(slopes: Array, confusion: Array) -> float:
    """The delta method's standard error of the sum of the classes' scores.

    An example of class i that is predicted as j is a false negative of i, a false positive of j
    and a true negative of the rest.
    """
    hit, false_positive, false_negative = (slopes[:, :3] - slopes[:, 3:]).T
    influence = false_negative[:, None] + false_positive
    np.fill_diagonal(influence, hit)
    return float(np.sqrt((confusion * (influence + slopes[:, 3].sum()) ** 2).sum()))


def _no_skill(score: str, kind: Kind, counts: Array) -> float:
    """The best constant prediction's score. There is none where a constant can score 1."""
    shares = (counts[:, 0] + counts[:, 2]) / counts.sum(1)
    if score == "accuracy":
        return mean_of(np.maximum(shares, 1 - shares))
    if score == "balanced_accuracy":
        return 1 / len(shares) if kind == "classes" else 0.5
    if score in ("recall", "specificity"):
        return math.nan
    always = 2 * shares / (1 + shares) if score in ("f1", "dice") else shares
    return float(always.max() / np.count_nonzero(shares)) if kind == "classes" else mean_of(always)
