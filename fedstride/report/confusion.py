"""The confusion matrix: a table of counts for a few classes, and a picture for many."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

_MOST_TABULATED = 10
_MOST_DRAWN = 200
_MOST_MISTAKES = 8
_SHADES = 10


class Cell(NamedTuple):
    true: int
    predicted: int
    examples: int
    share: float
    """Of the true class."""


class Confusion:
    def __init__(self, counts: list[list[int]]) -> None:
        self._counts = counts
        self.totals = [sum(row) for row in counts]
        self.classes = len(counts)
        self.is_tabulated = self.classes <= _MOST_TABULATED
        self.is_drawn = _MOST_TABULATED < self.classes <= _MOST_DRAWN

    def rows(self) -> Iterator[list[Cell]]:
        for true, (row, total) in enumerate(zip(self._counts, self.totals, strict=True)):
            yield [Cell(true, at, count, count / (total or 1)) for at, count in enumerate(row)]

    def largest_share(self) -> float:
        return max(self.totals) / (sum(self.totals) or 1)

    def commonest_mistakes(self) -> list[Cell]:
        mistakes = (cell for cell in self._filled() if cell.true != cell.predicted)
        return heapq.nlargest(_MOST_MISTAKES, mistakes, key=lambda cell: cell.examples)

    def paths(self) -> dict[float, str]:
        """For each opacity, an SVG path with a stroke of one unit through each of its cells."""
        strokes = defaultdict(list)
        for cell in self._filled():
            # The root keeps rare mistakes visible beside the diagonal.
            opacity = math.ceil(_SHADES * math.sqrt(cell.share)) / _SHADES
            strokes[opacity].append(f"M{cell.predicted} {cell.true}h1")
        return {opacity: "".join(each) for opacity, each in strokes.items()}

    def marks(self) -> dict[int, float]:
        """The classes that are labelled, and the middle of each in percent of the picture."""
        step = next(each for each in (2, 5, 10, 20, 50) if self.classes <= 8 * each)
        return {
            at: round(100 * (at + 0.5) / self.classes, 1) for at in range(0, self.classes, step)
        }

    def _filled(self) -> Iterator[Cell]:
        return (cell for row in self.rows() for cell in row if cell.examples)
