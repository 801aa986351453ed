"""The stage before training, in which all sites answer the job's questions. No I/O."""

from fedstride.common.errors import Halted
from fedstride.common.logs import listing
from fedstride.coordinator.rounds.requests import Asked
from fedstride.coordinator.rounds.round import Draw
from fedstride.coordinator.rounds.scheduler import Steps
from fedstride.coordinator.run.actions import Analyse, Commit
from fedstride.coordinator.run.run import Run
from fedstride.coordinator.run.scoring import Failure, SiteScoring
from fedstride.proto import federation_pb2 as pb


class AnalysisRun(Run):
    """Its model is empty. A crash starts it again, since its questions take little time."""

    def _run(self) -> Steps[None]:
        scheduler = self.scheduler
        try:
            yield from self._begin()
            yield from self._ask_all()
        except Halted as halt:
            yield from scheduler.dismiss(pb.End(failure=halt.reason))
            raise
        self.has_next_stage = bool(self.job.rounds or self.job.weights)
        if not self.has_next_stage:
            yield from scheduler.dismiss(pb.End())
            self.state.members.dismissed = sorted(scheduler.roster.dismissed)
            yield Commit()

    def _ask_all(self) -> Steps[None]:
        """Every answer must be of the same sites, so each question waits for all of them."""
        names, scoring = list(self.scheduler.roster.members), SiteScoring(self.scheduler)
        question: bytes | None = yield Analyse(None)
        while question:
            try:
                _, answers = yield from scoring.tallies(
                    Asked(question), draw=Draw(names, len(names))
                )
            except Failure as failure:
                raise Halted(str(failure)) from None
            if lacking := [name for name in names if not (answers and name in answers.reports)]:
                raise Halted(f"the description lacks the answers of {listing(lacking)}")
            question = yield Analyse(answers)
