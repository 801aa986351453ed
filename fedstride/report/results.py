"""The published model's scores, beside no skill, training alone and fine-tuning."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from fedstride.common.scoring.details import Details, Point
from fedstride.common.scoring.names import RANKING, canonical
from fedstride.coordinator.run.metrics import FinalScores, Key
from fedstride.report.charts import Axis, value_axis
from fedstride.report.comparison import Metric
from fedstride.report.reading import Run

_PARTS = ["test", "holdout", "alone", "finetuned"]


@dataclass(frozen=True)
class Estimate:
    value: float | None
    """None if the score is not defined or not finite."""
    interval: Point | None = None

    @classmethod
    def of(cls, value: float | None, interval: Point | None = None) -> Estimate:
        if value is None or not math.isfinite(value):
            return cls(None)
        return cls(value, interval if interval and all(map(math.isfinite, interval)) else None)


def estimate(scores: FinalScores | None, part: str, name: str) -> Estimate | None:
    """One score of "test", "holdout", "alone" or "finetuned", if that part has it."""
    if not scores or part not in _PARTS or name not in (values := getattr(scores, part)):
        return None
    return Estimate.of(values[name], scores.details.get(part, Details()).intervals.get(name))


def no_skill(scores: FinalScores | None, key: Key) -> float | None:
    """What the best constant prediction would score, if that is known."""
    source, name = key
    if not scores or not (details := scores.details.get(source)):
        return None
    if name == "accuracy" and name not in details.no_skill:
        return _largest_share(details.confusion, getattr(scores, source).get(name))
    return Estimate.of(details.no_skill.get(name)).value


def _largest_share(confusion: list[list[int]], accuracy: float | None) -> float | None:
    """The largest class's share, if the task's own accuracy is that of the confusion matrix."""
    totals, right = [*map(sum, confusion)], sum(row[at] for at, row in enumerate(confusion))
    if accuracy is None or not any(totals) or abs(accuracy - right / sum(totals)) > 1e-4:
        return None
    return max(totals) / sum(totals)


def axis_for(metric: Metric, estimates: Iterable[Estimate | None]) -> Axis:
    """An axis that holds these scores and their intervals."""
    ends = [end for each in estimates if each for end in (each.value, *(each.interval or ()))]
    known = [end for end in ends if end is not None]
    return value_axis(known or [0], is_percent=metric.is_percent)


@dataclass(frozen=True)
class Row:
    """One score, in each part of scores.json that has it."""

    metric: Metric
    parts: dict[str, Estimate]
    no_skill: float | None

    @classmethod
    def of(cls, metric: Metric, scores: FinalScores | None) -> Row:
        """Training alone and fine-tuning are scored on test data, so no holdout score has them."""
        source, name = metric.key
        parts = [source, "alone", "finetuned"] if source == "test" else [source]
        found = {part: score for part in parts if (score := estimate(scores, part, name))}
        return cls(metric, found, no_skill(scores, metric.key))

    @property
    def own(self) -> Estimate | None:
        """The published model's."""
        return self.parts.get(self.metric.key[0])

    @property
    def axis(self) -> Axis:
        return axis_for(self.metric, [*self.parts.values(), Estimate(self.no_skill)])

    @property
    def lacks_skill(self) -> bool:
        """Whether the interval, or else the score, fails to clear the no-skill rate."""
        if not self.own or self.own.value is None or self.no_skill is None:
            return False
        ends = self.own.interval or [self.own.value]
        return any(self.metric.sign * (end - self.no_skill) <= 0 for end in ends)

    @property
    def ranks_better_alone(self) -> bool:
        """Whether training alone leads in a score that also ranks examples of different sites."""
        own, alone = (self.parts.get(part, Estimate(None)).value for part in ("test", "alone"))
        is_behind = own is not None and alone is not None and alone > own
        return is_behind and canonical(self.metric.key[1]) in RANKING


@dataclass(frozen=True)
class Results:
    scores: FinalScores
    lead: Row
    tables: dict[str, list[Row]]
    """By "test" or "holdout", with that of the leading score first."""

    @property
    def source(self) -> str:
        return self.lead.metric.key[0]

    def details(self, part: str) -> Details:
        return self.scores.details.get(part, Details())

    def examples(self, source: str) -> int:
        """How many were scored, or 0 if that was not recorded."""
        at_sites = sum(site.examples for site in self.scores.by_site.values())
        return self.details(source).examples or (at_sites if source == "test" else 0)

    def by_class(self) -> tuple[list[Metric], list[tuple[float | None, ...]]]:
        """The scores that are means over classes, and a row of them for each class."""
        parts = self.details(self.source).by_class
        metrics = [row.metric for row in self.tables[self.source] if row.metric.key[1] in parts]
        columns = [parts[metric.key[1]] for metric in metrics]
        return metrics, list(zip(*columns, strict=False))


def results(run: Run, metrics: Mapping[Key, Metric], asked: Sequence[Key]) -> Results | None:
    """None if no model is published, or its scores say no more than the charts of the rounds."""
    scores = run.published
    if not scores:
        return None
    if run.costs and not (run.pooled or scores.alone or scores.finetuned or scores.cross_site):
        return None
    order = dict.fromkeys([*asked, *run.pooled_keys(), *metrics])
    every = (Row.of(metrics[key], scores) for key in order if key in metrics)
    if not (rows := [row for row in every if row.own]):
        return None
    lead = next((row for row in rows if row.own and row.own.value is not None), rows[0])
    tables: dict[str, list[Row]] = {lead.metric.key[0]: []}
    for row in rows:
        tables.setdefault(row.metric.key[0], []).append(row)
    return Results(scores, lead, tables)
