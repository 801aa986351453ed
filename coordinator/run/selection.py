"""Has a run's models scored, and decides when it ends and which one it may publish. No I/O."""

from collections.abc import Mapping
from typing import NoReturn

from fedstride.common.errors import Halted
from fedstride.common.job.schema import Job
from fedstride.common.logs import listing, log
from fedstride.common.privacy.accounting import SPENT
from fedstride.coordinator.rounds.requests import Scoring
from fedstride.coordinator.rounds.scheduler import Scheduler, Steps
from fedstride.coordinator.run import recording
from fedstride.coordinator.run.actions import Commit, Publish, Verify
from fedstride.coordinator.run.divergence import Divergence
from fedstride.coordinator.run.metrics import Line
from fedstride.coordinator.run.scores import HOLDOUT_LOSS, TEST_LOSS, TRAIN_LOSS, Scores
from fedstride.coordinator.run.scoring import Failure, SiteScoring
from fedstride.coordinator.run.state import Checkpoint, Delta, RunState
from fedstride.coordinator.run.stopping import EarlyStop, Ranking
from fedstride.proto import federation_pb2 as pb


class ModelSelection:
    def __init__(self, job: Job, state: RunState, scheduler: Scheduler) -> None:
        self._job, self._state, self._model, self._scheduler = job, state, state.model, scheduler
        expects_tests = (
            scheduler.assignments.sites_evaluate and bool(job.task) and not job.workers.buffer
        )
        self.ranking = Ranking(job, state, expects_tests=expects_tests)
        self._divergence, self._scoring = Divergence(state.metrics), SiteScoring(scheduler)
        self.latest: Line | None = None
        """The last line that is on the disk."""
        self._record(state.model.head, state.model.head.scores)

    # While training

    def score_before_round(self) -> Steps[None]:
        """Under masks, tallies need a secure sum of their own, so the scoring is apart."""
        if self._scheduler.assignments.scores_apart and not self._model.head.scores.are_complete:
            yield from self._score(self._model.head, needs_quorum=False, is_final=False)

    def take_scores(self, reports: Mapping[str, pb.Update], *, watch: bool = True) -> Steps[None]:
        """Take in what a round's sites say of the global that they started from."""
        head = self._model.head
        scores = yield from self._scoring.of_training(reports, head.scores)
        scores.are_of_global = head.model != head.blob
        scores.are_complete = (
            not scores.are_of_global
            and reports.keys() >= self._scheduler.roster.members.keys()
            and not {HOLDOUT_LOSS, TEST_LOSS}.isdisjoint(scores.columns)
        )
        if not head.scores.are_complete:
            self._record(head, scores)
        elif self._scheduler.assignments.scores_apart:
            scores = head.scores
        if watch and (alarm := self._divergence.blow_up(scores, [TEST_LOSS])):
            raise self.diverged(alarm)

    def admit(self, checkpoint: Checkpoint, step: Delta | None) -> None:
        """Make the checkpoint the current global, unless it has blown up."""
        if alarm := self._divergence.blow_up(checkpoint.scores, [TRAIN_LOSS, HOLDOUT_LOSS]):
            raise self.diverged(alarm)
        recording.close_lines(self._state)
        first, best = self._model.checkpoints[0], self._model.best
        # The untrained model is kept while it may yet be published, or need more scores.
        is_needed = not first.round and (
            not best or self._is_sampled(first) or bool(self._suspicion(best, first))
        )
        self._model.add(checkpoint, step, keep_untrained=is_needed)
        self._record(checkpoint, checkpoint.scores)

    def diverged(self, alarm: str) -> Failure:
        if self._state.privacy.release:  # it is paid for, and would only diverge again
            self._state.privacy.close_round()
        return Failure(f"it diverged after round {self._state.round}: {alarm}")

    def commit(self, *, awaits_scores: bool = False) -> Steps[None]:
        if not awaits_scores:
            recording.close_lines(self._state)
        lines = self._state.metrics.history.new_rounds
        yield Commit()
        for line in lines:
            extra = {"fields": line.figures()}
            log.info("round %d/%d: %s", line.round, self._job.rounds, line.summary(), extra=extra)
            self.latest = line

    def early_stop(self) -> Steps[EarlyStop | None]:
        """Why [stop] ends the run now, if it does. All sites first confirm what a sample says."""
        while stop := self.ranking.early_stop():
            if not (unconfirmed := [x for x in stop.rests_on if self._lacks_scores(x)]):
                break
            yield from self.score(unconfirmed[0])
        return stop

    def score(self, checkpoint: Checkpoint, *, needs_quorum: bool = True) -> Steps[None]:
        """Have every site score the checkpoint's model, unless they have."""
        if self._lacks_scores(checkpoint):
            yield from self._score(checkpoint, needs_quorum=needs_quorum, is_final=True)

    def _score(self, checkpoint: Checkpoint, *, needs_quorum: bool, is_final: bool) -> Steps[None]:
        yield Verify(checkpoint)
        request = Scoring(checkpoint.model, checkpoint.round)
        scores = yield from self._scoring.score(
            request, checkpoint.scores, needs_quorum=needs_quorum, is_final=is_final
        )
        scores.final_for = self._job.scores if is_final else None
        self._record(checkpoint, scores)

    # At the end

    def score_last_and_best(self) -> Steps[None]:
        yield from self.score(self._model.head)
        if (best := self._model.best) and self.ranking.goes_by_sites():
            yield from self.score(best)

    def approve(self, result: Checkpoint) -> Steps[None]:
        """Score the result and commit the last lines. Raises Failure if it is ruined."""
        if self._state.metrics.unscored:
            yield from self.score(self._model.head)
        if flaw := (yield from self._flaw(result, needs_quorum=True)):
            reason = f"the model of round {result.round} is ruined: {flaw}"
            self._model.mark_ruined(result.round, reason)
            raise Failure(reason)
        yield from self.commit()
        self.ranking.require_metric(is_over=True)
        if not (self._job.rounds or self._job.local.finetune or result.scores.columns):
            raise Halted(
                "rounds is 0, and no site has test data to score the model on",
                "Check each worker's --data and the task's test_data(), or the script's evaluate.",
            )

    def give_up(self, reason: str) -> Steps[NoReturn]:
        """Publish the newest model that is not ruined, or else the oldest, and stop with advice."""
        oldest, *later = self._model.sound()
        for good in (*reversed(later), oldest):
            if not (yield from self._flaw(good, needs_quorum=False)) or good is oldest:
                break
            self._model.mark_ruined(good.round, reason)
        if not self._model.best:
            self._state.metrics.ranked_by = ""
            self.ranking.see(good)
        yield from self.commit()
        yield from self.publish(good)
        result = f"model.safetensors is the last good model, from round {good.round}."
        raise Halted(reason, f"{result} {self._advice(reason, good)}")

    def publish(self, checkpoint: Checkpoint, *, is_new: bool = True) -> Steps[None]:
        model, members = self._model, self._state.members
        scores = recording.final_scores(self._state, checkpoint)
        yield Publish(checkpoint, scores, is_new)
        if model.published and model.published.round != checkpoint.round:
            self._scheduler.roster.dismissed, members.dismissed = set(), []
        model.published, model.published_after = scores, self._state.round
        yield Commit()
        if summary := scores.summary(len(members.sites)):
            log.info("the model of round %d has %s", checkpoint.round, summary)
        if is_new and (absent := scores.never_counted):
            log.warning(
                "the model is incomplete: no update of %s ever counted, so it has seen none of "
                "that data. For a slow site, set local.seconds or workers.buffer, and more rounds.",
                listing(absent),
            )

    def _flaw(self, checkpoint: Checkpoint, *, needs_quorum: bool) -> Steps[str | None]:
        """Why the checkpoint is ruined. An earlier one that looks far better is scored alike."""
        yield from self.score(checkpoint, needs_quorum=needs_quorum)
        first = self._model.checkpoints[0]
        if self._divergence.out_of_bounds(checkpoint) and self._is_sampled(first):
            yield from self.score(first, needs_quorum=needs_quorum)
        if flaw := self._divergence.out_of_bounds(checkpoint):
            return flaw
        for earlier in filter(None, [self._model.best, *self._model.sound()]):
            if earlier.round < checkpoint.round and self._suspicion(checkpoint, earlier):
                yield from self.score(earlier, needs_quorum=needs_quorum)
                if flaw := self._suspicion(checkpoint, earlier):
                    return flaw
        return None

    def _suspicion(self, checkpoint: Checkpoint, earlier: Checkpoint) -> str | None:
        """Why it looks ruined by the scores so far, alone or beside the earlier one."""
        regress = self._divergence.regress(checkpoint.scores, earlier, self.ranking.leading())
        return self._divergence.out_of_bounds(checkpoint) or regress

    def _is_sampled(self, first: Checkpoint) -> bool:
        """Whether it is the untrained model, and only some of the sites have scored it."""
        return self._job.workers.are_sampled and not first.round and self._lacks_scores(first)

    def _lacks_scores(self, checkpoint: Checkpoint) -> bool:
        asked, scores = self._scheduler.assignments, checkpoint.scores
        if asked.sites_tally and scores.final_for != self._job.scores:
            return True
        return (asked.sites_evaluate or asked.sites_probe) and not scores.are_complete

    def _record(self, checkpoint: Checkpoint, scores: Scores) -> None:
        self._model.set_scores(checkpoint, scores)
        self._divergence.calibrate(checkpoint)
        self.ranking.see(checkpoint)

    def _advice(self, reason: str, good: Checkpoint) -> str:
        if SPENT in reason:
            return "A spent budget does not come back, so only other sites can train it further."
        if any(why in reason for why in self._scheduler.roster.declined.values()):
            return "Mend what failed at those sites, and run the job again."
        if self._job.privacy.per_site and self._model.head.ruined:
            return "The noise of privacy.per_site needs more sites, or a lower clip."
        back = ""
        # An update that has cost privacy is only made anew after a rollback.
        if good.round != self._state.round or self._job.privacy.per_example:
            back = f"go back with `fedstride rollback {good.round}`, and "
        return (
            "Check the sites' data, or lower local.lr or algorithm.momentum; "
            f"then {back}run the same command to go on."
        )
