"""Each site's own score, worst first, and which sites are far behind the rest."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from fedstride.report.charts import Axis, value_axis
from fedstride.report.comparison import Metric
from fedstride.report.reading import Run, Score

MOST_SITES = 12
_BINS = 40


@dataclass(frozen=True)
class Ranking:
    """The sites of one run, by one metric."""

    ranked: list[tuple[str, Score]]
    median: float | None
    behind: int
    """How many of the first are far behind, or have a score that is not finite."""
    outdated: list[tuple[str, Score]]
    """Those that have not scored a recent global."""

    def histogram(self, axis: Axis) -> list[tuple[float, bool]]:
        """Each bin's height in percent, and whether it holds a site that is far behind."""
        bins = [
            (min(_BINS - 1, int(axis.place(score.value) * _BINS / 100)), rank < self.behind)
            for rank, (_, score) in enumerate(self.ranked)
            if score.value is not None
        ]
        counts = Counter(index for index, _ in bins)
        troubled = {index for index, is_behind in bins if is_behind}
        tallest = max(counts.values(), default=1)
        return [(100 * counts[index] / tallest, index in troubled) for index in range(_BINS)]


@dataclass(frozen=True)
class Fairness:
    metric: Metric
    rankings: list[Ranking]
    axes: list[Axis]


def fairness(metric: Metric, runs: Sequence[Run]) -> Fairness:
    tables = [ranking(run.site_scores.get(metric.key, {}), metric.sign) for run in runs]
    values = [[score.value or 0 for _, score in table.ranked] for table in tables]
    ends = [end for each in values if each for end in (min(each), max(each))]
    frame = [0, 1] if metric.is_percent else [0]  # bars start at zero
    axes = []
    for own in values:
        # Runs share a scale, except that one which diverged must not flatten the others' bars.
        reach = 10 * max(map(abs, own), default=0)
        near = [end for end in ends if abs(end) <= reach]
        axes.append(value_axis([*frame, *near], is_percent=metric.is_percent))
    return Fairness(metric, tables, axes)


def ranking(scores: dict[str, Score], sign: int) -> Ranking:
    # A site that was last chosen long ago scored a worse model, and would look badly served.
    newest = max((score.round for score in scores.values()), default=0)
    recent = {name: score for name, score in scores.items() if score.round >= 0.9 * newest}
    merits = {name: sign * score.value for name, score in recent.items() if score.value is not None}
    order = [
        *(name for name in recent if name not in merits),
        *sorted(merits, key=merits.__getitem__),
    ]
    ranked = [(name, recent[name]) for name in order]
    outdated = [(name, score) for name, score in scores.items() if name not in recent]
    if not merits:
        return Ranking(ranked, None, len(ranked), outdated)
    middle = median(merits.values())
    usual_distance = median(abs(merit - middle) for merit in merits.values())
    threshold = middle - max(3 * usual_distance, 0.1 * abs(middle))
    keeping_up = sum(merit >= threshold for merit in merits.values())
    return Ranking(ranked, sign * middle, len(ranked) - keeping_up, outdated)
