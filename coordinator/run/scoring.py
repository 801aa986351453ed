"""Has the sites score a model, and their tallies pooled. No I/O."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from fedstride.common.logs import listing, log
from fedstride.common.scoring.tally import describe
from fedstride.coordinator.rounds.requests import Request, Scoring
from fedstride.coordinator.rounds.round import Close, Halt, Retry, Round
from fedstride.coordinator.rounds.scheduler import Scheduler, Steps
from fedstride.coordinator.run.actions import Measure, Measured
from fedstride.coordinator.run.scores import PASSES, Scores
from fedstride.proto import federation_pb2 as pb

type Reports = dict[str, pb.Update]


class Failure(Exception):
    """Why the run must end with its last good model."""


class SiteScoring:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def ask(self, request: Request, **rules: Any) -> Steps[Round]:
        round_, decision = yield from self._scheduler.gather(request=request, **rules)
        if isinstance(decision, Halt):
            raise Failure(decision.reason)
        return round_

    def score(
        self, request: Scoring, earlier: Scores, *, needs_quorum: bool, is_final: bool = True
    ) -> Steps[Scores]:
        """`earlier`, with all sites' scores. Final ones take more passes if bins are too wide."""
        reports, best = yield from self._pass(request, needs_quorum, is_final)
        for _ in range(PASSES - 1):
            if not (best and best.finer_grid):
                break
            finer = request._replace(grid=best.finer_grid)
            again, measured = yield from self._pass(finer, needs_quorum, is_final)
            if not (measured and set(measured.pool.sites) >= set(best.pool.sites)):
                break
            reports, best = again, measured
        pool = best.pool if best else None
        if not pool and earlier.are_complete:  # masks may not be opened again over other sites
            pool = earlier.pools.get("test")
        scores = earlier.with_reports(reports, pool)
        scores.are_complete = True
        return scores

    def of_training(self, reports: Mapping[str, pb.Update], earlier: Scores) -> Steps[Scores]:
        """`earlier`, with what a round's sites say of the global that they started from."""
        tallied = self._tallied(reports)
        measured: Measured | None = (yield Measure(tallied)) if tallied else None
        return earlier.with_reports(reports, measured.pool if measured else None)

    def _pass(
        self, request: Scoring, needs_quorum: bool, is_final: bool
    ) -> Steps[tuple[Reports, Measured | None]]:
        reports, tallies = yield from self.tallies(request, needs_quorum=needs_quorum)
        if not tallies:
            return reports, None
        return reports, (yield tallies._replace(grid=request.grid, is_final=is_final))

    def tallies(self, request: Request, **rules: Any) -> Steps[tuple[Reports, Measure | None]]:
        """Ask the sites. Under masks, their tallies then go through a secure sum."""
        scheduler = self._scheduler
        while True:
            round_ = yield from self.ask(request, **rules)
            order = dict(scheduler.roster.members)
            reports = dict(sorted(round_.accepted.items(), key=lambda item: order[item[0]]))
            tallied = self._tallied(reports)
            if not (tallied and scheduler.exchanges_keys):
                break
            for name in reports.keys() - tallied.keys():
                reports[name].ClearField("keys")
            decision = yield from scheduler.sum_securely(round_)
            if isinstance(decision, Close):
                tallied = {name: tallied[name] for name in tallied if name in round_.accepted}
                break
            log.warning("%s; no tally was opened", decision.reason)
            if not isinstance(decision, Retry):
                return reports, None
        if not tallied:
            return reports, None
        masked = [order[name] for name in tallied] if scheduler.exchanges_keys else []
        return reports, Measure(
            tallied, number=round_.number, masked=masked, residue=round_.residue
        )

    def _tallied(self, reports: Mapping[str, pb.Update]) -> Reports:
        """The reports whose tallies can be added: those of the commonest layout."""
        given = {name: each for name, each in reports.items() if each.tally.layout}
        if not given:
            return {}
        [(usual, _)] = Counter(each.tally.layout for each in given.values()).most_common(1)
        odd = [
            f"{name} ({describe(each.tally.layout)})"
            for name, each in given.items()
            if each.tally.layout != usual
        ]
        if odd:
            text = "the pooled scores leave out %s, since the other sites have %s"
            log.warning(text, listing(odd), describe(usual))
        alike = {name: each for name, each in given.items() if each.tally.layout == usual}
        if len(alike) < 2 and not self._scheduler.assignments.discloses.update:
            log.warning("there are no pooled scores: under masks, two sites must have test data")
            return {}
        return alike
