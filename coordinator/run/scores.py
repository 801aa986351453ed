"""A model's scores, kept site by site so that two models can be compared on the same sites."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from fedstride.common.scoring.details import Details, Point
from fedstride.proto import federation_pb2 as pb

HOLDOUT_LOSS, TEST_LOSS = "holdout/loss", "test/loss"
PROBE_LOSS = "probe/loss"
"""The model's own loss on a few training batches."""
TRAIN_LOSS = "train/loss"
"""The mean loss during the round that made the model."""
PASSES = 4
"""The most passes over the data for one model's pooled scores, each with finer bins."""
ALL = ""
"""In a column, it stands for the holdout data, or for all the sites of a pooled score."""


class Score(NamedTuple):
    value: float
    examples: int


type BySite = dict[str, Score]


class _Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")


class SitePool(_Record):
    values: dict[str, float]
    intervals: dict[str, Point] = {}


class Pool(_Record):
    """The pooled scores of one source."""

    names: list[str]
    """The job's `scores` at the time."""
    values: dict[str, float]
    sites: list[str] = []
    by_site: dict[str, SitePool] = {}
    """Empty under masks."""
    details: Details | None = None


class Scores(_Record):
    columns: dict[str, BySite] = {}
    """By "source/name", as in "test/accuracy"."""
    pools: dict[str, Pool] = {}
    """By source. Their values are columns too."""
    sizes: dict[str, int] = {}
    """Beside a pool, each site's test examples."""
    are_of_global: bool = False
    """Whether the sites scored the global, where the model is an average or lies behind it."""
    are_complete: bool = False
    """Whether every site was asked to score the model itself."""
    final_for: list[str] | None = None
    """The job's `scores` when the sites were asked for their last word on it, if they were."""

    @classmethod
    def of_holdout(cls, means: Mapping[str, float], pool: Pool | None = None) -> Scores:
        values = {**means, **pool.values} if pool else means
        columns = {f"holdout/{name}": {ALL: Score(x, 1)} for name, x in values.items()}
        return cls(columns=columns, pools={"holdout": pool} if pool else {})

    def with_holdout(self, holdout: Scores) -> Scores:
        """These scores, with other holdout scores."""
        kept = self.only("test", "probe", "train")
        both = {"columns": kept.columns | holdout.columns, "pools": kept.pools | holdout.pools}
        return self.model_copy(update=both)

    def with_reports(self, reports: Mapping[str, pb.Update], pool: Pool | None = None) -> Scores:
        """These scores, with what the sites report in place of earlier test scores."""
        added: dict[str, BySite] = {}
        for site, report in reports.items():
            for name, value in sorted(report.test.items()):
                examples = report.scored_examples.get(name, report.test_examples)
                added.setdefault(f"test/{name}", {})[site] = Score(value, examples)
            if examples := report.probed_examples or (report.examples if has_losses(report) else 0):
                added.setdefault(PROBE_LOSS, {})[site] = Score(report.first_loss, examples)
        kept = self.only("holdout", "probe", "train")
        if pool:
            examples = sum(reports[x].test_examples for x in pool.sites if x in reports) or 1
            added |= {f"test/{name}": {ALL: Score(x, examples)} for name, x in pool.values.items()}
            kept.pools["test"] = pool
        sizes = {site: each.test_examples for site, each in reports.items() if each.test_examples}
        return Scores(columns=kept.columns | added, pools=kept.pools, sizes=sizes if pool else {})

    def only(self, *sources: str) -> Scores:
        kept = {key: each for key, each in self.columns.items() if key.split("/")[0] in sources}
        pools = {source: pool for source, pool in self.pools.items() if source in sources}
        return Scores(columns=kept, pools=pools, sizes=self.sizes if "test" in pools else {})

    def pooled(self, source: str) -> dict[str, float]:
        """Each of the source's scores over all its sites, by name."""
        return {name: mean(column) for name, column in self.of(source).items()}

    def of(self, source: str) -> dict[str, BySite]:
        columns = sorted(self.only(source).columns.items())
        return {key.partition("/")[2]: column for key, column in columns}

    def by_site(self, source: str) -> dict[str, BySite]:
        """For each site, its scores by name."""
        table: dict[str, BySite] = {}
        for name, column in self.of(source).items():
            for site in column.keys() - {ALL}:
                table.setdefault(site, {})[name] = column[site]
        for site, own in self.pools[source].by_site.items() if source in self.pools else ():
            pooled = {name: Score(x, self.sizes.get(site, 0)) for name, x in own.values.items()}
            table.setdefault(site, {}).update(pooled)
        order = (site for column in self.of(source).values() for site in column if site != ALL)
        return {site: table[site] for site in dict.fromkeys([*order, *table])}

    def sites(self) -> list[str]:
        """Those that the test scores cover."""
        return list(dict.fromkeys(site for sites in self._coverage().values() for site in sites))

    def partial_coverage(self) -> dict[str, list[str]]:
        """The sites of each test score that covers fewer than that."""
        count = len(self.sites())
        return {name: sites for name, sites in self._coverage().items() if len(sites) < count}

    def _coverage(self) -> dict[str, list[str]]:
        return {
            name: self.pools["test"].sites if ALL in column else list(_known(column))
            for name, column in self.of("test").items()
        }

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
