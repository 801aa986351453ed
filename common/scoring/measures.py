"""The scores that a tally gives, and whether they need another pass on a finer grid."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from fedstride.common.scoring.decisions import decision_score
from fedstride.common.scoring.details import Details
from fedstride.common.scoring.estimates import Estimate
from fedstride.common.scoring.grid import Grid
from fedstride.common.scoring.names import (
    DECISION,
    PROBABILITY,
    RANKING,
    REGRESSION,
    any_of,
    canonical,
)
from fedstride.common.scoring.probabilities import brier_score, calibration
from fedstride.common.scoring.ranking import Ranking
from fedstride.common.scoring.refinement import refine
from fedstride.common.scoring.regression import regression_scores
from fedstride.common.scoring.tally import Layout, Tally, read_layout
from fedstride.common.tensors.dtypes import Array

_COUNTS = ("examples", "rows", "counts", "confusion", "histogram", "calibration")
_FEWEST_TO_LOOK_LIKE_PROBABILITIES = 10

type Parts = Mapping[str, Array]


class Measured(NamedTuple):
    values: dict[str, float]
    """NaN where a score is undefined."""
    details: Details
    problem: str
    """Why values are NaN, as a clause, or else empty."""


@np.errstate(all="ignore")
def measure(tally: Tally, names: Sequence[str], grid: bytes) -> Measured:
    """The named scores of a tally that was made on `grid`. No words make it raise."""
    layout, parts = read_layout(tally.layout), tally.parts()
    details = Details(examples=max(int(parts["examples"]), 0))
    values = {name: math.nan for name in names if canonical(name) != "confusion_matrix"}
    if not names:
        return Measured(values, details, "")
    if problem := _unusable(layout, parts, names, grid):
        return Measured(values, details, problem)
    withheld = () if layout.kind == "regression" else _scale_dependent(layout, parts)
    if layout.kind == "regression":
        estimates = regression_scores(parts["rows"], parts["moments"])
        reason = "the targets do not vary"
    else:
        scores = {canonical(name) for name in names}.difference(withheld)
        estimates = _class_scores(layout, parts, scores, withheld, grid, details)
        reason = "the targets lack a class"
        if any_of(names, withheld):
            reason = (
                "the outputs look like probabilities: return logits instead, "
                "by torch.logit of a sigmoid or torch.log of a softmax"
            )
    for name in values:
        estimate = estimates.get(canonical(name))
        if estimate is None or not math.isfinite(estimate.value):
            continue
        values[name] = estimate.value
        if estimate.interval and not parts["many_rows"]:
            details.intervals[name] = estimate.interval
        if math.isfinite(estimate.no_skill):
            details.no_skill[name] = estimate.no_skill
        if estimate.by_class is not None:
            by_class = estimate.by_class.tolist()
            details.by_class[name] = [x if math.isfinite(x) else None for x in by_class]
    missing = [name for name in names if math.isnan(values.get(name, 0))]
    missing = missing or [name for name in names if canonical(name) in withheld]
    problem = f"there is no {' or '.join(missing)} because {reason}" if missing else ""
    return Measured(values, details, problem)


@np.errstate(all="ignore")
def finer_grid(tallies: Iterable[Tally], names: Sequence[str], grid: bytes) -> bytes | None:
    """A grid for another pass, or None if each tally's ranking scores are accurate enough.

    Tallies of another layout than the first usable one are left out.
    """
    scores = [score for score in RANKING if any_of(names, [score])]
    usable = (tally for tally in tallies if scores and _ranks(tally, names, grid))
    first = next(usable, None)
    if first is None:
        return None
    bins = Grid.read(grid, read_layout(first.layout).columns)
    alike = chain([first], (tally for tally in usable if tally.layout == first.layout))
    finer = refine(bins, (Ranking(tally.parts()["histogram"], bins) for tally in alike), scores)
    return finer.encode() if finer else None


def _ranks(tally: Tally, names: Sequence[str], grid: bytes) -> bool:
    """Whether the tally gives ranking scores."""
    layout, parts = read_layout(tally.layout), tally.parts()
    return not (_unusable(layout, parts, names, grid) or "auroc" in _scale_dependent(layout, parts))


def _unusable(layout: Layout, parts: Parts, names: Sequence[str], grid: bytes) -> str:
    """Why the tally gives no score at all, or else nothing."""
    needed = "moments" if any_of(names, REGRESSION) else "counts"
    if needed not in parts or (any_of(names, RANKING + PROBABILITY) and not layout.bins):
        return "the tally was made for other scores"
    if "histogram" in parts:
        try:
            bins = Grid.read(grid, layout.columns)
        except ValueError as error:
            return str(error)
        if (bins.bins, bins.checksum) != (layout.bins, layout.grid):
            return "the tally was made on another grid"
    if any(parts[name].min() < 0 for name in _COUNTS if name in parts):
        return "the tally holds negative counts"
    if parts["not_finite"]:
        if layout.kind == "regression":
            return "some outputs or targets are NaN, infinite or too large"
        return "some outputs are NaN"
    if not parts["rows" if layout.kind == "regression" else "counts"].any():
        return "no example has a target"
    return ""


def _scale_dependent(layout: Layout, parts: Parts) -> tuple[str, ...]:
    """The scores that would be wrong, if the outputs look like probabilities and not logits."""
    rows = parts["counts"].sum(1, dtype=float).max()
    if parts["logits"] or rows < _FEWEST_TO_LOOK_LIKE_PROBABILITIES:
        return ()
    if layout.kind == "classes":
        return PROBABILITY + RANKING
    return PROBABILITY + DECISION if parts["thresholded"] else PROBABILITY


def _class_scores(
    layout: Layout,
    parts: Parts,
    scores: set[str],
    withheld: tuple[str, ...],
    grid: bytes,
    details: Details,
) -> dict[str, Estimate]:
    """The estimates of `scores`. The confusion matrix and the curves go into `details`."""
    counts, confusion = parts["counts"].astype(float), parts.get("confusion")
    estimates = {
        score: decision_score(score, layout.kind, counts, confusion)
        for score in scores.intersection(DECISION) - {"confusion_matrix"}
    }
    if confusion is not None:
        details.confusion = confusion.tolist()
    elif layout.kind == "binary" and "confusion_matrix" not in withheld:
        details.confusion = parts["counts"][0][[[3, 1], [2, 0]]].tolist()
    if layout.bins and "auroc" not in withheld:
        ranking = Ranking(parts["histogram"], Grid.read(grid, layout.columns))
        details.roc, details.precision_recall = ranking.roc(), ranking.precision_recall()
        if "auroc" in scores:
            estimates["auroc"] = ranking.auroc()
        if "average_precision" in scores:
            estimates["average_precision"] = ranking.average_precision()
    if layout.bins and "brier" not in withheld:
        estimates["brier"] = brier_score(layout.kind, counts, parts["brier"])
        estimates["calibration"], details.calibration = calibration(
            parts["calibration"], parts["confidence"]
        )
    return estimates
