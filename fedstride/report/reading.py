"""Reads a state folder, which may be in use, in one pass over its rounds."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from fedstride.common.analysis.flags import Description
from fedstride.common.errors import FedstrideError
from fedstride.common.scoring.names import canonical
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run.metrics import (
    FinalScores,
    HistoryFile,
    HistoryReader,
    Key,
    Line,
    SiteLines,
)
from fedstride.coordinator.run.migration import read_state
from fedstride.coordinator.run.state import Checkpoint, RunState
from fedstride.coordinator.status import read_status
from fedstride.report.attendance import Attendance
from fedstride.table.exact.results import Results

_DATA = ["test", "holdout"]


class Cost(NamedTuple):
    """What a run had spent by the end of a round."""

    round: int = 0
    seconds: float = 0
    bytes: int = 0


class Score(NamedTuple):
    value: float | None
    round: int
    examples: int | None


class Run:
    def __init__(self, name: str, state: CoordinatorFolder) -> None:
        self.name, self.status = name, read_status(state)
        self.job: dict[str, Any] = {}
        self.costs: dict[int, Cost] = {}
        self.total = Cost()
        self.curves: defaultdict[Key, dict[int, float]] = defaultdict(dict)
        """Each metric's finite values, by round."""
        self.site_scores: defaultdict[Key, dict[str, Score]] = defaultdict(dict)
        """Each metric's latest value, by site."""
        self.has_secret_draw = False
        """Then epsilon holds only for those who cannot tell which sites were in a round."""
        self.published: FinalScores | None = None
        """The scores of model.safetensors, unless the run has gone on since."""
        self.epsilons: tuple[float | None, float | None] = None, None
        self.description = _read_result(state.description, Description)
        self.fit = _read_result(state.fit_results[1], Results)
        self._best: Checkpoint | None = None
        finished = 0
        if state.progress.exists() or state.metrics.exists():
            run = read_state(state)
            HistoryFile(state.metrics).verify(run.metrics.history.rounds)
            HistoryFile(state.site_metrics).verify(run.metrics.history.sites)
            self.job, self.has_secret_draw = run.job, _has_secret_draw(run)
            self._best = run.model.best
            self.epsilons = run.privacy.epsilons()
            if run.model.published_after == run.round:
                self.published = run.model.published
            finished = run.round - bool(run.metrics.unscored)  # which has no line yet
        self.pooled = _pooled_names(self.job, self.published)
        """The scores that are of all sites' examples pooled, with the leading one first."""
        self.attendance = Attendance(finished, [worker.name for worker in self.status.workers])
        # Later lines were written while we read, or a rollback has yet to remove them.
        for line in HistoryReader(state.metrics, Line):
            if line.round <= finished:
                self._add_round(line)
        site_lines = HistoryReader(state.site_metrics, SiteLines)
        self._add_sites(each for each in site_lines if each.round <= finished)

    def metrics(self) -> list[Key]:
        """Every metric that a round, a site or the published model has."""
        published = [(part, name) for part in _DATA for name in getattr(self.published, part, {})]
        return list(dict.fromkeys([*self.curves, *self.site_scores, *published]))

    def pooled_keys(self) -> list[Key]:
        """Those of the pooled scores that have a value, with the leading one first."""
        keys = [(source, name) for source in _DATA for name in self.pooled]
        return [key for key in keys if self.has(key)]

    def has(self, key: Key) -> bool:
        """Whether a round or the published model has a finite value of it."""
        return bool(self.curves.get(key)) or self._published(key) is not None

    @property
    def has_bare_accuracy(self) -> bool:
        """Whether it reports accuracy, with no pooled score to tell skill from a common class."""
        names = (name for source, name in self.metrics() if source in _DATA)
        return not self.pooled and any("accuracy" in name.lower() for name in names)

    def result(self, key: Key) -> tuple[int, float]:
        """The published model's round and score or, if it has none, the last round's."""
        if self.published and (value := self._published(key)) is not None:
            return self.published.round, value
        return next(reversed(self.curves[key].items()))

    def best(self, key: Key, sign: int) -> tuple[int, float]:
        """The best checkpoint's round and score. Rounds that other sites scored may look better."""
        if self._best and math.isfinite(value := self._best.scores.value("/".join(key))):
            return self._best.round, value
        return max(self.curves[key].items(), key=lambda item: sign * item[1])

    def values(self, key: Key) -> list[float]:
        at_sites = [score.value for score in self.site_scores.get(key, {}).values()]
        return [
            *self.curves.get(key, {}).values(),
            *filter(None, [*at_sites, self._published(key)]),
        ]

    def _published(self, key: Key) -> float | None:
        value: float | None = getattr(self.published, key[0], {}).get(key[1])
        return value if value is not None and math.isfinite(value) else None

    def _add_round(self, line: Line) -> None:
        traffic = self.total.bytes + line.bytes_up + line.bytes_down
        spent = Cost(line.round, self.total.seconds + line.seconds, traffic)
        # A round's time and bytes would tell how many were drawn.
        self.total = Cost(line.round) if self.has_secret_draw else spent
        self.costs[line.round] = self.total
        for key, value in line.scores().items():
            self.curves[key][line.round] = value
        self.attendance.add_round(line)

    def _add_sites(self, rounds: Iterable[SiteLines]) -> None:
        # This loop sees every answer of the run, so it only notes which is each site's last.
        trained, tested = {}, {}
        for lines in rounds:
            seconds, number = {}, lines.round
            for name, site in lines.sites.items():
                if site.seconds is not None:
                    seconds[name] = site.seconds
                if site.train_loss is not None:
                    trained[name] = site.train_loss, number, site.examples
                if site.test:
                    tested[name] = site.test, number, site.test_examples
            self.attendance.add_times(number, seconds)
        for name, score in trained.items():
            self.site_scores["train", "loss"][name] = Score(*score)
        for name, (test, number, examples) in tested.items():
            for metric, value in test.items():
                self.site_scores["test", metric][name] = Score(value, number, examples)


def _read_result[Content: BaseModel](path: Path, kind: type[Content]) -> Content | None:
    try:
        return kind.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        raise FedstrideError(f"{path} is damaged. Restore it, or remove it.") from None


def _pooled_names(job: dict[str, Any], published: FinalScores | None) -> list[str]:
    names = list(job.get("scores") or [])
    for details in published.details.values() if published else []:
        names += [*details.intervals, *details.no_skill]
    followed = canonical(job.get("stop", {}).get("metric", "").lower())
    return sorted(dict.fromkeys(names), key=lambda name: canonical(name.lower()) != followed)


def _has_secret_draw(state: RunState) -> bool:
    """Whether any round so far drew its sites in secret, whatever the job has become since."""
    if not state.job.get("privacy", {}).get("per_site"):
        return False
    workers = state.job["workers"]
    was_sampled = any(mechanism.rate < 1 for mechanism, _ in state.privacy.ledger.uses)
    return was_sampled or workers["per_round"] not in (None, workers["count"])


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Reads the runs, each named by as much of the end of its path as tells them all apart."""
    given = {folder.resolve(): folder for folder in folders}
    depth = 1
    while len({path.parts[-depth:] for path in given}) < len(given):
        depth += 1
    return [
        Run(str(Path(*path.parts[-depth:])), CoordinatorFolder(folder))
        for path, folder in given.items()
    ]
