"""Writes each round's lines: first what it trained, and then what the sites scored."""

import time
from collections.abc import Mapping

from fedstride.common.evaluation import weighted_means
from fedstride.common.job import Job
from fedstride.coordinator.history import Line, SiteLine, read_lines
from fedstride.coordinator.layout import CoordinatorState
from fedstride.coordinator.progress import Progress
from fedstride.coordinator.round import Round
from fedstride.coordinator.stopping import Stopping
from fedstride.proto import federation_pb2 as pb


class Journal:
    def __init__(
        self, job: Job, state: CoordinatorState, progress: Progress, sites_evaluate: bool
    ) -> None:
        self._progress, self._sites_evaluate = progress, sites_evaluate
        self._expects_tests = sites_evaluate and bool(job.task)  # a script may give none
        self.stopping = Stopping(job.stop, self._expects_tests)
        if job.stop.is_set:  # from the lines, so that it follows a rollback or a changed job
            for line in read_lines(state.metrics, Line):
                self.stopping.see(line)
        self.start_clock()

    def start_clock(self) -> None:
        self._last_close = time.monotonic()

    def add(
        self,
        round_: Round,
        updates: Mapping[str, pb.Update],
        holdout: Mapping[str, float],
        epsilon: float | None,
    ) -> None:
        losses = {
            name: each.train_loss
            for name, each in updates.items()
            if each.steps and (each.first_loss or each.train_loss)  # a script may give none
        }
        mean = weighted_means(({"": loss}, updates[name].examples) for name, loss in losses.items())
        opened, self._last_close = self._last_close, time.monotonic()
        self._progress.unscored = Line(
            round=round_.number,
            seconds=round(self._last_close - opened, 6),
            workers=list(updates),
            rejected=dict(sorted(round_.rejected.items())),
            missing=sorted(round_.unanswered),
            bytes_up=round_.bytes_up,
            bytes_down=round_.bytes_down,
            train_loss=mean.get(""),
            holdout={**holdout},
            epsilon=epsilon,
        )
        self._progress.unscored_sites = {
            name: SiteLine(
                examples=update.examples if update.steps else None,
                seconds=round(round_.seconds.get(name, 0.0), 4),
                train_loss=losses.get(name),
            )
            for name, update in updates.items()
        }
        if not self._sites_evaluate:
            self.score({})

    def score(self, reports: Mapping[str, pb.Update]) -> None:
        """Complete the last round's lines, if they are still waiting."""
        if not (line := self._progress.unscored):
            return
        tested = {name: each for name, each in reports.items() if each.test}
        line.test = {**weighted_means((each.test, each.test_examples) for each in tested.values())}
        for name, report in tested.items():
            site = self._progress.unscored_sites.setdefault(name, SiteLine())
            site.test_examples, site.test = report.test_examples, dict(sorted(report.test.items()))
        # Where no chosen site had test data, a training loss must not compete with test losses.
        self._progress.record(is_comparable=bool(tested or line.holdout) or not self._expects_tests)
        self.stopping.see(line)
