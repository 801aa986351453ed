"""One run of a job, apart from any network: what each closed round makes of it."""

from pathlib import Path
from typing import NoReturn

from fedstride.common.devices import DeviceChoice
from fedstride.common.errors import FedstrideError, Halted
from fedstride.common.job import Job
from fedstride.common.loading import import_algorithm
from fedstride.common.logs import log
from fedstride.common.task import overrides
from fedstride.coordinator.aggregation import Aggregation
from fedstride.coordinator.divergence import Diverged, Watch, advice
from fedstride.coordinator.history import Line
from fedstride.coordinator.holdout import Holdout
from fedstride.coordinator.journal import Journal
from fedstride.coordinator.opening import initial_model, open_run
from fedstride.coordinator.progress import Anchor, Checkpoint, Member
from fedstride.coordinator.publish import publish
from fedstride.coordinator.roster import Roster
from fedstride.coordinator.round import Draw, Round
from fedstride.coordinator.saving import Saver
from fedstride.coordinator.spool import Spool
from fedstride.coordinator.store import RunStore
from fedstride.coordinator.succession import Succession
from fedstride.proto import federation_pb2 as pb


class Run:
    def __init__(self, job: Job, folder: Path, store: RunStore, device: DeviceChoice) -> None:
        """`folder` is where the job's files are."""
        self.job, self.store = job, store
        self._is_simulated = store.state.simulated.exists()
        task, weights = initial_model(job, folder)
        import_algorithm(job.algorithm.name, folder)
        self.manifest = weights.manifest
        # Any script may score, and the last assignment also brings each one the final model.
        has_tests = task is None or overrides(task, "test_data")
        self.sites_evaluate = has_tests and not job.privacy.is_differential
        progress = self.progress = open_run(store, job, weights)
        self.latest: Line | None = None
        self.succession = Succession(job, store, progress, self.manifest.moving)
        self.spool = Spool(store, progress, self.manifest.moving, job)
        self._aggregation = Aggregation(job, store, progress, self.spool, self.manifest.moving)
        self._watch = Watch(progress.first_losses)
        self._holdout = None if task is None else Holdout.of(task, weights, job, device)
        if job.stop.is_set and job.privacy.is_differential and not self._holdout:
            raise FedstrideError(
                "[stop] has no score to go by: differential privacy withholds those of the sites, "
                "and there is no holdout_data()."
            )
        self._saver = Saver(task, weights, store) if task and overrides(task, "save") else None
        if progress.head.round == 0:
            self._watch.check_holdout(self._score(progress.head), is_untrained=True)
        self.commit()
        self._journal = Journal(job, store.state, progress, self.sites_evaluate)

    @property
    def is_trained(self) -> bool:
        return self.progress.head.round >= self.job.rounds or bool(self.early_end)

    @property
    def early_end(self) -> str:
        """Why the run ends before the job's rounds, if it does."""
        privacy, is_short = self._aggregation.privacy, self.progress.head.round < self.job.rounds
        if privacy and is_short and privacy.is_spent:
            return f"epsilon is {privacy.epsilon:.4g}, and another round would exceed the budget"
        return self._journal.stopping.reason

    def begin(self, members: dict[str, int]) -> None:
        """Record who is in, so that a restart need not gather them again."""
        self._update_members(members)
        self.commit()
        self._journal.start_clock()

    def next_round(self, roster: Roster, last: Round | None, *, trains: bool) -> Round:
        number, draw = self.progress.head.round + 1, None
        if trains and (survivors := self.progress.survivors) and not self.progress.release:
            draw = Draw(survivors, quorum=len(survivors))
        elif trains and self._aggregation.privacy:
            draw = self._aggregation.privacy.draw(list(roster.members))
        attempt = last.attempt if last and last.number == number else 0
        job = self.job
        return Round(
            number, job.workers, job.seed, roster, trains=trains, draw=draw, attempt=attempt
        )

    def needs_secure_sum(self, round_: Round) -> bool:
        trained = sum(bool(update.examples) for update in round_.accepted.values())
        return self.job.privacy.secure_aggregation and trained > 1 and not self.progress.release

    def record_survivors(self, names: list[str]) -> None:
        self.progress.survivors = names
        self.store.record(self.progress)

    def close(self, round_: Round, members: dict[str, int]) -> None:
        """Turn the round's accepted updates into the next global, durably."""
        # Site order, not arrival order, so that sums are the same in every run.
        updates = dict(sorted(round_.accepted.items(), key=lambda item: members[item[0]]))
        self._update_members(members)
        try:
            self._watch.check_sites(updates.values(), is_untrained=self.progress.head.round == 0)
            self._journal.score(updates)
            if round_.trains and not self.is_trained:
                self._advance(round_, updates)
        except Diverged as alarm:
            if self.progress.release:  # it is paid for, and would only diverge again
                self.progress.release, self.progress.survivors = None, []
            self.halt(round_, f"it diverged after round {self.progress.head.round}: {alarm}")
        self.commit()
        self.spool.recycle()
        self._journal.stopping.check_metric()

    def halt(self, round_: Round, reason: str) -> NoReturn:
        self._journal.score(round_.reports)
        self._watch.condemn(self.progress.checkpoints, round_.reports.values(), reason)
        self.commit()
        self.give_up(reason)

    def give_up(self, reason: str) -> NoReturn:
        """Publish the last good global, and stop with advice."""
        good = self.publish()
        result = f"{self.store.state.model} is the last good model, from round {good.round}."
        raise Halted(reason, f"{result} {advice(reason, good.round, self.progress.head.round)}")

    def finish(self) -> None:
        if self.early_end:
            log.info("stopping after round %d: %s", self.progress.head.round, self.early_end)
        self.publish()

    def publish(self) -> Checkpoint:
        self.spool.empty()
        good = self.progress.sound_checkpoints()[-1]
        publish(self.store, self.progress, good, self.store.state.model)
        if self._saver:
            self._saver.save(good.model)
        return good

    def commit(self) -> None:
        lines = self.progress.metrics_tail
        held = (
            self.progress.held_for_sites(anchors=self.succession.anchored)
            if self._is_simulated
            else []
        )
        self.store.commit(self.progress, held)
        for line in lines:
            extra = {"fields": line.figures()}
            log.info("round %d/%d: %s", line.round, self.job.rounds, line.summary(), extra=extra)
            self.latest = line

    def _update_members(self, members: dict[str, int]) -> None:
        known = self.progress.members
        self.progress.members = {
            name: known.get(name) or Member(index=index) for name, index in members.items()
        }

    def _advance(self, round_: Round, updates: dict[str, pb.Update]) -> None:
        progress, start = self.progress, self.progress.head.blob
        for name, update in updates.items():
            progress.members[name].examples = update.examples
        checkpoint, step, carried = self.succession.follow(self._aggregation.of(round_, updates))
        holdout = self._score(checkpoint)
        self._watch.check_holdout(holdout)
        for name, update in updates.items():
            progress.members[name].anchor = Anchor.after(update, start)
        progress.add(checkpoint, step, carried)
        privacy = self._aggregation.privacy
        self._journal.add(round_, updates, holdout, privacy.epsilon if privacy else None)

    def _score(self, checkpoint: Checkpoint) -> dict[str, float]:
        if not self._holdout:
            return {}
        return self._holdout.score(self.store.path(checkpoint.model), checkpoint.round)
