"""The published model at each site, against training alone, and the cross-site table."""

from collections.abc import Iterable
from dataclasses import dataclass

from fedstride.coordinator.run.metrics import SiteScores, Values
from fedstride.report.charts import Axis
from fedstride.report.comparison import Metric
from fedstride.report.results import Estimate, Results, axis_for

MOST_SITES = 20


@dataclass(frozen=True)
class SiteRow:
    name: str
    examples: int
    federated: Estimate
    alone: float | None
    finetuned: float | None

    @classmethod
    def of(cls, name: str, site: SiteScores, score: str) -> SiteRow:
        federated = Estimate.of(site.test.get(score), site.intervals.get(score))
        alone, finetuned = _value(site.alone, score), _value(site.finetuned, score)
        return cls(name, site.examples, federated, alone, finetuned)

    @property
    def change(self) -> float | None:
        """From training alone to the federated model."""
        if self.alone is None or self.federated.value is None:
            return None
        return self.federated.value - self.alone

    @property
    def may_be_chance(self) -> bool:
        """Whether the score of training alone lies within the federated model's interval."""
        interval = self.federated.interval
        return bool(
            interval and self.alone is not None and interval[0] <= self.alone <= interval[1]
        )


class SiteTable:
    def __init__(self, metric: Metric, sites: dict[str, SiteScores]) -> None:
        self.metric = metric
        rows = [SiteRow.of(name, site, metric.key[1]) for name, site in sites.items()]
        self.count = len(rows)
        self.compared = sum(row.change is not None for row in rows)
        self.gained = [row.name for row in rows if self.gain(row) > 0]
        self.lost = [row.name for row in rows if self.gain(row) < 0]
        self.by_chance = sum(row.may_be_chance and bool(row.change) for row in rows)
        self.rows = sorted(rows, key=self._merit)[:MOST_SITES]
        """Those that gained least come first or, with no baseline, those that score worst."""

    def gain(self, row: SiteRow) -> float:
        return self.metric.sign * (row.change or 0)

    @property
    def axis(self) -> Axis:
        alone = [Estimate(row.alone) for row in self.rows]
        return axis_for(self.metric, [*(row.federated for row in self.rows), *alone])

    def _merit(self, row: SiteRow) -> tuple[bool, float, float]:
        value = row.federated.value
        return value is None, self.gain(row), self.metric.sign * (value or 0)


class CrossTable:
    """A row for each site's own model and for the federated one, and a column for each site."""

    def __init__(self, metric: Metric, results: Results) -> None:
        self.metric, score = metric, metric.key[1]
        cross, sites = results.scores.cross_site, results.scores.by_site
        hosts = {name for row in cross.values() for name in row}
        self.count = len(names := sorted({*cross, *hosts}))
        self.columns = names[:MOST_SITES]
        own = {name: sites.get(name, SiteScores()) for name in self.columns}
        self.federated = [_value(site.test, score) for site in own.values()]
        self.rows: dict[str, list[float | None]] = {}
        for owner in filter(cross.__contains__, self.columns):
            scored = {owner: own[owner].alone} | cross[owner]
            self.rows[owner] = [_value(scored.get(name, {}), score) for name in self.columns]
        cells = [cell for row in (self.federated, *self.rows.values()) for cell in row]
        merits = [metric.sign * cell for cell in cells if cell is not None]
        self._worst, self._best = min(merits, default=0), max(merits, default=0)

    def shade(self, value: float) -> float:
        """From 0 for the table's worst score to 1 for its best."""
        return (self.metric.sign * value - self._worst) / (self._best - self._worst or 1)


def site_table(results: Results) -> SiteTable | None:
    sites = results.scores.by_site
    metric = _first_known(results, (site.test for site in sites.values()))
    return SiteTable(metric, sites) if metric else None


def cross_table(results: Results) -> CrossTable | None:
    cells = (cell for row in results.scores.cross_site.values() for cell in row.values())
    metric = _first_known(results, cells)
    return CrossTable(metric, results) if metric else None


def _first_known(results: Results, scored: Iterable[Values]) -> Metric | None:
    """The most prominent test score that any of these has. Masks leave a site only its means."""
    known = {name for values in scored for name in values if _value(values, name) is not None}
    metrics = (row.metric for row in results.tables.get("test", []))
    return next((metric for metric in metrics if metric.key[1] in known), None)


def _value(values: Values, name: str) -> float | None:
    return Estimate.of(values.get(name)).value
