"""One run of a job, as a state machine with no I/O.

Events go to its `scheduler`, and the time to `advance`, which says what to do next. The gRPC loop
and the simulator both drive it.
"""

from collections.abc import Mapping

from fedstride.common.algorithm import Contributor, GlobalRound
from fedstride.common.errors import Halted
from fedstride.common.job.schema import Job
from fedstride.common.logs import log
from fedstride.common.storage.blobs import Blob
from fedstride.common.tensors.deltas import shares
from fedstride.coordinator.rounds import admission
from fedstride.coordinator.rounds.assignments import Assignments
from fedstride.coordinator.rounds.round import Close, Draw, Halt, Retry, Round
from fedstride.coordinator.rounds.scheduler import Scheduler, Steps
from fedstride.coordinator.run import actions, recording
from fedstride.coordinator.run.actions import Action, Commit, Diverged, NextGlobal, Spooled
from fedstride.coordinator.run.own_models import OwnModelStages
from fedstride.coordinator.run.resume import adopt_job
from fedstride.coordinator.run.scores import TRAIN_LOSS, Score, has_losses
from fedstride.coordinator.run.scoring import Failure
from fedstride.coordinator.run.selection import ModelSelection
from fedstride.coordinator.run.site_budget import SiteBudget
from fedstride.coordinator.run.state import Checkpoint, Member, RunState
from fedstride.proto import federation_pb2 as pb


def per_step(update: pb.Update) -> float:
    """An update's weight under local.seconds, so that more steps bring no more say (FedNova)."""
    return update.examples / max(1, update.steps)


class Run:
    def __init__(
        self, job: Job, state: RunState, assignments: Assignments, *, is_simulated: bool = False
    ) -> None:
        self.job, self.state = job, state
        self.scheduler = Scheduler(job, state, assignments, is_simulated=is_simulated)
        self._discloses = assignments.discloses
        self._budget = SiteBudget.of(job, state.privacy)
        self.selection = ModelSelection(job, state, self.scheduler)
        self.early_end = ""
        """Why the run ends before the job's rounds, if it does."""
        self.has_next_stage = False
        """Whether, once it has ended, the job goes on with another Run."""
        self._last_close: float | None = None
        self._members: dict[str, int] = {}
        """Each site's index when the round closed. A revocation may come after that."""
        self._steps = self._run()

    def advance(self, time: float, outcome: object = None) -> Action | None:
        """The next action, given the `outcome` of the last. None once the job is done."""
        self.scheduler.tick(time)
        try:
            return self._steps.send(outcome)
        except StopIteration:
            return None

    def abandon(self, reason: str) -> None:
        """Do no more than tell the workers that the job has failed, if they do not know its end."""
        self._steps = self._abandon(reason)

    def _abandon(self, reason: str) -> Steps[None]:
        scheduler = self.scheduler
        if scheduler.round:
            scheduler.round.closed, scheduler.sum = True, None
            yield actions.Withdraw([*scheduler.round.seats])
        if scheduler.end is None:
            yield from scheduler.dismiss(pb.End(failure=reason))

    def _run(self) -> Steps[None]:
        scheduler = self.scheduler
        try:
            try:
                result = yield from self._train()
                yield from self.selection.approve(result)
            except Failure as failure:
                yield from self.selection.give_up(str(failure))
        except Halted as halt:
            yield from scheduler.dismiss(pb.End(failure=halt.reason))
            raise
        if self.early_end:
            where = f"stopping after round {self.state.round}: " * bool(self.state.round)
            log.info("%s%s", where, self.early_end)
        stages = OwnModelStages(self.job, self.state, scheduler, result)
        yield from self.selection.publish(result)
        if (yield from stages.run()):
            yield from self.selection.publish(result, is_new=False)
        delivery = scheduler.assignments.delivering(result.model)
        yield from scheduler.dismiss(pb.End(result=delivery, round=result.round))
        self.state.members.dismissed = sorted(scheduler.roster.dismissed)
        yield Commit()

    def _train(self) -> Steps[Checkpoint]:
        """Run rounds until the job or its [stop] says to end. Returns the model to publish."""
        model = self.state.model
        if model.head.ruined:
            raise Failure(model.head.ruined)
        if not self.job.rounds or self.early_end:
            yield from self._begin()
        while not (stop := (yield from self.selection.early_stop())) and self._has_rounds_left():
            if self._last_close is None:
                yield from self._begin()
            yield from self._next_round()
        if not stop:
            yield from self.selection.score_last_and_best()
            stop = yield from self.selection.early_stop()
        if not stop:
            return model.best_or_last() if self.job.stop.publish == "best" else model.head
        self.early_end = stop.reason
        return stop.result

    def _next_round(self) -> Steps[None]:
        self._follow_roster()
        yield from self.selection.score_before_round()
        round_ = yield from self._gather()
        yield from self.selection.take_scores(self._in_site_order(round_.accepted))
        if not (yield from self.selection.early_stop()):
            yield from self._close(round_)

    def _has_rounds_left(self) -> bool:
        """Whether the job and its privacy budget allow another round."""
        if self.state.round >= self.job.rounds:
            return False
        if self._budget and self._budget.is_spent:
            spent = f"epsilon is {self._budget.epsilon:.4g}"
            self.early_end = f"{spent}, and another round would exceed the budget"
        return not self.early_end

    def _begin(self) -> Steps[None]:
        """Wait for the sites that are new, before the first round that this process trains."""
        members, count = self.state.members, self.job.workers.count
        adopt_job(self.state, self.job)
        if count > members.awaited:
            new = count - members.awaited
            yield from self.scheduler.assemble(min(count, len(members.sites) + new))
            members.awaited = count
            self._follow_roster()
            yield Commit()
        self._last_close = self.scheduler.time

    def _gather(self) -> Steps[Round]:
        """The next round's updates. Only secure aggregation ever needs another attempt."""
        while True:
            draw = self._draw()
            is_judged = self._discloses.statistics and not (draw or self.job.algorithm.is_robust)
            decision: Close | Halt | Retry
            round_, decision = yield from self.scheduler.gather(
                draw=draw, find_outliers=self._find_outliers if is_judged else None
            )
            self._members = dict(self.scheduler.roster.members)
            if isinstance(decision, Close) and self._is_masked(round_):
                decision = yield from self.scheduler.sum_securely(round_)
            if isinstance(decision, Close):
                return round_
            if isinstance(decision, Halt):
                reports = self._in_site_order(round_.reports)
                yield from self.selection.take_scores(reports, watch=False)
                raise Failure(decision.reason)
            log.warning("%s; nothing was opened, and it starts again", decision.reason)
            yield Commit()

    def _close(self, round_: Round) -> Steps[None]:
        """Turn the round's accepted updates into the next global, durably."""
        state, start = self.state, self.state.model.head
        updates = self._in_site_order(round_.accepted)
        for name, update in updates.items():
            member = state.members.sites.setdefault(name, Member(index=self._members[name]))
            member.examples = update.examples
        following = yield from self._aggregate(round_, updates)
        checkpoint = following.checkpoint
        for name, update in updates.items():
            if has_losses(update):
                losses = checkpoint.scores.columns.setdefault(TRAIN_LOSS, {})
                losses[name] = Score(update.train_loss, update.examples)
        self.selection.admit(checkpoint, following.step)
        if self._discloses.statistics:
            moves = [round_.moves[name] for name in updates if name in round_.moves]
            if admission.note_moves(moves, state.metrics):
                checkpoint.doubt = "its updates were far longer than any before"
        state.model.residual, state.algorithm = following.residual, following.algorithm
        state.privacy.close_round()
        for name, update in updates.items():
            (member := state.members.sites[name]).count(update, start.blob, round_.number)
            if member.personal:
                member.keep_personal(state.model.kept())
        if any(update.lost_memory for update in updates.values()):
            state.reset_algorithm()
        self._follow_roster()
        for name in round_.seats.keys() & state.members.sites.keys():
            state.members.sites[name].was_asked = True
        recording.open_lines(state, round_, updates, self._seconds_since_close())
        yield from self.selection.commit(awaits_scores=self.scheduler.assignments.sites_evaluate)
        if any(update.examples for update in updates.values()):
            self.selection.ranking.require_metric(is_over=False)

    def _seconds_since_close(self) -> float:
        assert self._last_close is not None and self.scheduler.time is not None
        seconds, self._last_close = self.scheduler.time - self._last_close, self.scheduler.time
        return seconds

    def _aggregate(self, round_: Round, updates: Mapping[str, pb.Update]) -> Steps[NextGlobal]:
        """Ask for the next global. If no site has trained, it is the current one again."""
        state, number, job = self.state, round_.number, self.job
        trained = {name: update for name, update in updates.items() if update.examples}
        source: Spooled | Blob
        if budget := self._budget:
            if not state.privacy.release:  # or else a crash came after it, and it stands
                deviation = budget.mechanism.noise * budget.guarantee.clip
                release = yield actions.AddNoise(self._spooled(round_, trained), deviation)
                budget.charge(release, list(updates))
                yield Commit(is_between_rounds=False)
            assert state.privacy.release
            source = state.privacy.release
            # The algorithm learns nothing of who took part.
            rate = budget.mechanism.rate
            closing = GlobalRound(number, job.local.lr, [], job.workers.count, rate)
        elif trained:
            source, closing = self._spooled(round_, trained), self._closing(number, trained)
        else:
            if not round_.rejected:
                self._require_examples(number)
            head = state.model.head
            scores = head.scores.only("holdout")
            same = Checkpoint(round=number, blob=head.blob, served=head.served, scores=scores)
            return NextGlobal(same, None, state.model.residual, state.algorithm)
        following: NextGlobal | Diverged = yield actions.Aggregate(source, closing)
        if isinstance(following, Diverged):
            raise self.selection.diverged(str(following))
        return following

    def _draw(self) -> Draw | None:
        """The sites that privacy fixes for the next round, if it does."""
        privacy = self.state.privacy
        if privacy.survivors and not privacy.release:
            return Draw(privacy.survivors, quorum=len(privacy.survivors))
        return self._budget.draw(list(self.scheduler.roster.members)) if self._budget else None

    def _find_outliers(self, round_: Round) -> dict[str, str]:
        return admission.find_outliers(round_.accepted, round_.moves, self.state.metrics)

    def _is_masked(self, round_: Round) -> bool:
        trained = sum(bool(update.examples) for update in round_.accepted.values())
        return self.scheduler.exchanges_keys and trained > 1 and not self.state.privacy.release

    def _in_site_order(self, updates: Mapping[str, pb.Update]) -> dict[str, pb.Update]:
        """Sort by site, and not by arrival, so that sums are the same in every run."""
        return dict(sorted(updates.items(), key=lambda item: self._members[item[0]]))

    def _follow_roster(self) -> None:
        """Record who is in. The algorithm starts afresh if its state holds a site that is gone."""
        gone = self.state.members.follow(self.scheduler.roster.members)
        if any(member.anchor and "memory" in member.anchor.state for member in gone):
            self.state.reset_algorithm()

    def _spooled(self, round_: Round, trained: Mapping[str, pb.Update]) -> Spooled:
        is_masked = bool(trained) and not self._discloses.update
        if is_masked and len(trained) < 2:
            raise Halted(
                f"only one site of round {round_.number} has examples, so the secure sum would be "
                "its update",
                "Check the sites' data, or choose more workers for each round.",
            )
        # Under masks, the dropouts had their shares too.
        peers = round_.reports.keys() - round_.rejected.keys() if is_masked else trained
        examples: dict[str, float] = {name: round_.reports[name].examples for name in peers}
        if self.job.local.seconds:
            examples = {name: per_step(round_.reports[name]) for name in peers}
        parts = shares(examples, self.job.algorithm.max_share) if trained else {}
        by_index = {self._members[name]: parts[name] for name in trained}
        return Spooled(round_.number, by_index, round_.residue)

    def _closing(self, number: int, trained: Mapping[str, pb.Update]) -> GlobalRound:
        contributors = [Contributor(each.examples, max(1, each.steps)) for each in trained.values()]
        total, sites = self._federation_size()
        return GlobalRound(number, self.job.local.lr, contributors, total, len(trained) / sites)

    def _federation_size(self) -> tuple[float, int]:
        """Its examples, and its sites that have any. One that has not answered is of mean size."""
        members = self.state.members.sites
        sizes = [member.examples for member in members.values() if member.examples is not None]
        return sum(sizes) * len(members) / len(sizes), max(1, len(members) - sizes.count(0))

    def _require_examples(self, number: int) -> None:
        sizes = [member.examples for member in self.state.members.sites.values()]
        if not any(sizes) and (None not in sizes or number == self.job.rounds):
            raise Halted(
                "every site is empty, with no training examples",
                "Check each worker's --data and the task's train_data().",
            )
