"""A model's scores, kept site by site so that two models can be compared on the same sites."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from fedstride.proto import federation_pb2 as pb

HOLDOUT_LOSS, TEST_LOSS = "holdout/loss", "test/loss"
PROBE_LOSS = "probe/loss"
"""The model's own loss on a few training batches."""
TRAIN_LOSS = "train/loss"
"""The mean loss during the round that made the model."""


class Score(NamedTuple):
    value: float
    examples: int


type BySite = dict[str, Score]


class Scores(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    columns: dict[str, BySite] = {}
    """By "source/name", as in "test/accuracy". The holdout data counts as one nameless site."""
    are_of_global: bool = False
    """Whether the sites scored the global, where the model is an average or lies behind it."""
    are_complete: bool = False
    """Whether every site was asked to score the model itself."""

    @classmethod
    def of_holdout(cls, values: Mapping[str, float]) -> Scores:
        return cls(columns={f"holdout/{name}": {"": Score(x, 1)} for name, x in values.items()})

    def with_reports(self, reports: Mapping[str, pb.Update]) -> Scores:
        """These scores, with what the sites report in place of earlier test scores."""
        added: dict[str, BySite] = {}
        for site, report in reports.items():
            for name, value in sorted(report.test.items()):
                examples = report.scored_examples.get(name, report.test_examples)
                added.setdefault(f"test/{name}", {})[site] = Score(value, examples)
            if examples := report.probed_examples or (report.examples if has_losses(report) else 0):
                added.setdefault(PROBE_LOSS, {})[site] = Score(report.first_loss, examples)
        kept = {key: each for key, each in self.columns.items() if not key.startswith("test/")}
        return Scores(columns=kept | added)

    def only(self, *sources: str) -> Scores:
        kept = {key: each for key, each in self.columns.items() if key.split("/")[0] in sources}
        return Scores(columns=kept)

    def pooled(self, source: str) -> dict[str, float]:
        """The mean of each of the source's scores, by name."""
        return {name: mean(column) for name, column in self.of(source).items()}

    def of(self, source: str) -> dict[str, BySite]:
        columns = sorted(self.only(source).columns.items())
        return {key.partition("/")[2]: column for key, column in columns}

    def sites(self) -> list[str]:
        """Those that the test scores cover."""
        known = map(_known, self.of("test").values())
        return list(dict.fromkeys(site for column in known for site in column))

    def partial_coverage(self) -> dict[str, list[str]]:
        """The sites of each test score that covers fewer than that."""
        covered, count = {x: list(_known(y)) for x, y in self.of("test").items()}, len(self.sites())
        return {name: sites for name, sites in covered.items() if len(sites) < count}

    def known(self, key: str) -> BySite:
        return _known(self.columns.get(key, {}))

    def value(self, key: str) -> float:
        """NaN if there is none."""
        return mean(self.columns.get(key, {}))

    def beside(self, other: Scores, key: str) -> tuple[BySite, BySite]:
        """Both columns, cut down to the sites that have a value in each."""
        ours, theirs = self.known(key), other.known(key)
        shared = [site for site in ours if site in theirs]
        return {site: ours[site] for site in shared}, {site: theirs[site] for site in shared}


def has_losses(update: pb.Update) -> bool:
    """A script may report none, and differential privacy withholds them."""
    return bool(update.steps and (update.first_loss or update.train_loss))


def mean(column: BySite) -> float:
    """Weighted by examples. A site whose value is NaN is left out with its examples."""
    known = _known(column).values()
    examples = sum(score.examples for score in known)
    return sum(score.value * score.examples for score in known) / examples if known else math.nan


def _known(column: BySite) -> BySite:
    return {site: x for site, x in column.items() if x.examples and not math.isnan(x.value)}
