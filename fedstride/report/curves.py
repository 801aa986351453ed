"""The ROC, precision-recall and calibration curves of the published model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fedstride.common.scoring.details import Details, Point
from fedstride.common.scoring.names import canonical
from fedstride.report.results import Results

_DIAGONAL = [(0.0, 0.0), (1.0, 1.0)]
_NEAREST = 0.3  # percent of a chart, between two points that are drawn


@dataclass(frozen=True)
class Curve:
    look: str
    """One of "model", "alone", "no-skill" and "ideal"."""
    points: list[Point]
    """In percent from the top left corner."""
    dots: Sequence[float] = ()
    """The width of each point's dot, in pixels."""


@dataclass(frozen=True)
class Figure:
    title: str
    horizontal: str
    vertical: str
    curves: list[Curve]
    """The last is drawn on top."""


def figures(results: Results) -> list[Figure]:
    """Those for which the published model has points."""
    own = results.details(results.source)
    parts = {"alone": results.details("alone")} if results.source == "test" else {}
    parts["model"] = own
    found = []
    if own.roc:
        curves = [_curve(look, part.roc) for look, part in parts.items() if part.roc]
        guides = [_curve("no-skill", _DIAGONAL)]
        found.append(Figure("ROC", "false positive rate", "true positive rate", guides + curves))
    if own.precision_recall:
        points = {look: part.precision_recall for look, part in parts.items()}
        curves = [_curve(look, each) for look, each in points.items() if each]
        guides = _level(_positive_share(own))
        found.append(Figure("Precision and recall", "recall", "precision", guides + curves))
    if own.calibration:
        curves = [_calibration(look, part) for look, part in parts.items() if part.calibration]
        guides = [_curve("ideal", _DIAGONAL)]
        axes = "predicted probability", "share that came true"
        found.append(Figure("Calibration", *axes, guides + curves))
    return found


def _positive_share(details: Details) -> float | None:
    """The precision of a model with no skill, at every recall."""
    for name, share in details.no_skill.items():
        if canonical(name) == "average_precision":
            return share
    totals = [sum(row) for row in details.confusion]
    if not any(totals):
        return None
    # The curve of many classes is the mean of those that occur.
    return totals[1] / sum(totals) if len(totals) == 2 else 1 / sum(map(bool, totals))


def _level(height: float | None) -> list[Curve]:
    return [] if height is None else [_curve("no-skill", [(0, height), (1, height)])]


def _curve(look: str, points: Sequence[Point]) -> Curve:
    """Leaves out points that could not be told from the one before."""
    placed = [_placed(*point) for point in points]
    kept = placed[:1]
    for point in placed[1:-1]:
        if math.dist(point, kept[-1]) >= _NEAREST:
            kept.append(point)
    return Curve(look, kept + placed[1:][-1:])


def _calibration(look: str, details: Details) -> Curve:
    """A dot for each bin that has examples. Its area grows with their count."""
    bins = [each for each in details.calibration if each[2]]
    most = max((count for *_, count in bins), default=1)
    dots = [round(3 + 9 * math.sqrt(count / most), 1) for *_, count in bins]
    return Curve(look, [_placed(predicted, share) for predicted, share, _ in bins], dots)


def _placed(x: float, y: float) -> Point:
    return round(100 * x, 1), round(100 - 100 * y, 1)
