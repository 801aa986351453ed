"""How far bins can have moved AUROC and average precision, and the finer grid that mends it."""

from collections.abc import Iterable

import numpy as np

from fedstride.common.scoring.grid import MAX_ADDED_EDGES, Grid
from fedstride.common.scoring.ranking import Ranking
from fedstride.common.tensors.dtypes import Array

TOLERANCE = 0.001
_MOST_PIECES = 4096


class BinningError:
    """What the unknown order of the rows within each bin can do to one score."""

    def __init__(self, ranking: Ranking, grid: Grid, score: str) -> None:
        defined = ranking.defined(score)
        rows = defined[ranking.column] & (ranking.positives > 0) & (grid.widths[ranking.bins] > 1)
        self.bins = ranking.bins[rows]
        column = ranking.column[rows]
        positives, negatives = ranking.positives[rows], ranking.negatives[rows]
        weight = positives / ranking.all_positives[column] / defined.sum()
        if score == "auroc":
            self._half_width = weight * negatives / ranking.all_negatives[column] / 2
            self._bias = np.zeros_like(weight)
            self.worst = self._half_width
            return
        true, false = ranking.true[rows], ranking.false[rows]
        middle = true - (positives - 1) / 2  # the true positives at the bin's middle one
        tied = true / (true + false)
        highest = true / (true + false - negatives)
        lowest = middle / (middle + false)
        shuffled = middle / (middle + false - negatives / 2)
        self._half_width = weight * (highest - lowest) / 2
        self._bias = weight * (tied - shuffled)
        self.worst = weight * np.maximum(highest - tied, tied - lowest)

    def bound(self) -> float:
        """The bias under a random order plus four deviations, or the worst case if that is less."""
        likely = abs(self._bias.sum()) + 4 * np.sqrt((self._half_width**2).sum())
        return float(min(likely, self.worst.sum()))

    def causes(self) -> Array:
        """Which bins to split: all but the harmless, whose bound is a fraction of the tolerance."""
        order = np.argsort(self.worst, kind="stable")
        likely = np.abs(self._bias[order]).cumsum()
        likely += 4 * np.sqrt((self._half_width[order] ** 2).cumsum())
        bounds = np.minimum(likely, self.worst[order].cumsum())
        return order[np.count_nonzero(bounds <= TOLERANCE / 4) :]


def refine(grid: Grid, rankings: Iterable[Ranking], scores: list[str]) -> Grid | None:
    """A grid that splits the bins which put any ranking's score outside the tolerance."""
    blame = np.zeros(grid.bins)
    needed = np.zeros(grid.bins, bool)
    for ranking in rankings:
        needed[ranking.bins[ranking.positives > 0]] = True
        for score in scores:
            error = BinningError(ranking, grid, score)
            if error.bound() > TOLERANCE:
                causes = error.causes()
                np.maximum.at(blame, error.bins[causes], np.nan_to_num(error.worst[causes]))
    # An added edge between two bins without positives changes no score, so its room is reused.
    after = np.searchsorted(grid.edges, grid.added)
    kept = grid.added[needed[after] | needed[after - 1]]
    room = (MAX_ADDED_EDGES - len(kept)) * 3 // 4  # the rest is for a later pass
    bins = np.argsort(-blame, kind="stable")[: min(np.count_nonzero(blame > 0), room // 8)]
    if not len(bins):
        return None
    shares = np.sqrt(blame[bins])
    pieces = 4 + (shares / shares.sum() * (room - 6 * len(bins))).astype(np.int64)
    edges = _split(grid.edges[bins], grid.widths[bins], pieces.clip(max=_MOST_PIECES))
    return Grid(grid.columns, np.union1d(kept, edges))


def _split(starts: Array, widths: Array, pieces: Array) -> Array:
    """Edges that cut each bin evenly, and that give its roundest value a bin of its own.

    Ties tend to lie on values with few bits, such as zero, whole numbers and bfloat16. Only a
    bin of one value shows that its rows are tied.
    """
    pieces = np.minimum(pieces, widths)
    owner = np.repeat(np.arange(len(starts)), pieces)
    place = np.arange(len(owner)) - (pieces.cumsum() - pieces)[owner]
    even = starts[owner] + widths[owner] * place // pieces[owner]
    lasts = starts + widths - 1
    shared = np.frexp((np.maximum(starts - 1, 0) ^ lasts).astype(float))[1] - 1
    roundest = lasts >> shared << shared
    edges = [even[place > 0], roundest[roundest > starts], roundest[roundest < lasts] + 1]
    return np.concatenate(edges)
