"""One run of a job, apart from any network: what each closed round makes of it."""

import time
from collections.abc import Iterable
from typing import NoReturn

import torch

from fedstride.common.blobs import Blob, Bytes, read_chunks
from fedstride.common.compression import Codec
from fedstride.common.errors import Halted
from fedstride.common.evaluation import weighted_means
from fedstride.common.job import Job
from fedstride.common.loading import build
from fedstride.common.logs import log
from fedstride.common.task import Task, overrides
from fedstride.common.weights import Weights
from fedstride.coordinator.aggregate import Contribution, aggregate
from fedstride.coordinator.divergence import Diverged, Watch
from fedstride.coordinator.holdout import Holdout
from fedstride.coordinator.opening import open_run
from fedstride.coordinator.progress import Anchor, Checkpoint, Line, Member, Step
from fedstride.coordinator.publish import publish
from fedstride.coordinator.round import Round
from fedstride.coordinator.spool import Spool
from fedstride.coordinator.store import RunStore
from fedstride.proto import federation_pb2 as pb


class Run:
    def __init__(
        self, job: Job, task_class: type[Task], store: RunStore, device: torch.device
    ) -> None:
        self.job, self.store = job, store
        task, model = build(task_class, job)
        weights = Weights(model)
        self.manifest = weights.manifest
        self.sites_evaluate = overrides(task, "test_data")
        self.progress = open_run(store, job, weights)
        self.latest: Line | None = None
        self._codec = Codec.named(job.transport.compression, self.manifest.moving)
        self.spool = Spool(store, self.progress, self.manifest.moving, self._codec)
        self._watch = Watch(self.progress.first_losses)
        self._holdout = Holdout.of(task, weights, job, device, store.path(self.progress.frozen))
        if self.progress.head.round == 0:
            self._watch.check_holdout(self._score(self.progress.head.blob, 0), is_untrained=True)
        self.commit()
        self._last_close = time.monotonic()

    def begin(self, members: dict[str, int]) -> None:
        """Record who is in, so that a restart need not gather them again."""
        self._update_members(members)
        self.commit()
        self._last_close = time.monotonic()

    def close(self, round_: Round, members: dict[str, int]) -> None:
        """Turn the round's accepted updates into the next global, durably."""
        # Site order, not arrival order, so that sums are the same in every run.
        updates = dict(sorted(round_.accepted.items(), key=lambda item: members[item[0]]))
        self._update_members(members)
        try:
            self._watch.check_sites(updates.values(), is_untrained=self.progress.head.round == 0)
            self._record_test_scores(updates.values())
            if round_.trains:
                self._advance(round_, updates)
        except Diverged as alarm:
            self.halt(round_, f"it diverged after round {self.progress.head.round}: {alarm}")
        self.commit()
        self.spool.recycle()

    def halt(self, round_: Round, reason: str) -> NoReturn:
        reports, head = round_.reports.values(), self.progress.head
        self._record_test_scores(reports)
        for checkpoint in reversed(self.progress.checkpoints[1:]):  # the oldest always stands
            blew_up = checkpoint is head and self._watch.condemns_start(reports)
            if not (blew_up or self._watch.is_suspect(checkpoint)):
                break
            checkpoint.condemned = reason
        self.commit()
        self.give_up(reason)

    def give_up(self, reason: str) -> NoReturn:
        """Publish the last good global, and stop with advice."""
        good = self.publish()
        advice = "run the same command to go on"
        if good is not self.progress.head:
            advice = f"go back with `fedstride rollback {good.round}`, and {advice}"
        raise Halted(
            reason,
            f"{self.store.state.model} is the last good model, from round {good.round}. Check the "
            f"sites' data, or lower local.lr or algorithm.momentum; then {advice}.",
        )

    def publish(self) -> Checkpoint:
        self.spool.empty()
        good = self.progress.sound_checkpoints()[-1]
        publish(self.store, self.progress, good, self.store.state.model)
        return good

    def commit(self) -> None:
        lines = self.progress.metrics_tail
        self.store.commit(self.progress)
        for line in lines:
            log.info("round %d/%d: %s", line.round, self.job.rounds, line.summary())
            self.latest = line

    def _update_members(self, members: dict[str, int]) -> None:
        known = self.progress.members
        self.progress.members = {
            name: known.get(name) or Member(index=index) for name, index in members.items()
        }

    def _record_test_scores(self, updates: Iterable[pb.Update]) -> None:
        if line := self.progress.unscored:
            line.test = {**weighted_means((each.test, each.test_examples) for each in updates)}
            self.progress.record(line)

    def _advance(self, round_: Round, updates: dict[str, pb.Update]) -> None:
        progress, start = self.progress, self.progress.head.blob
        blob, step, residual = self._save(self._mean(round_, updates))
        holdout = self._score(blob, round_.number)
        self._watch.check_holdout(holdout)
        for name, update in updates.items():
            owed = Blob.from_proto(update.residual) if update.HasField("residual") else None
            progress.members[name].anchor = Anchor(round=round_.number, blob=start, residual=owed)
        progress.add(Checkpoint(round=round_.number, blob=blob), step, residual)
        line = self._line(round_, updates, holdout)
        if self.sites_evaluate:
            progress.unscored = line
        else:
            progress.record(line)

    def _line(
        self, round_: Round, updates: dict[str, pb.Update], holdout: dict[str, float]
    ) -> Line:
        losses = weighted_means(({"": each.train_loss}, each.examples) for each in updates.values())
        opened, self._last_close = self._last_close, time.monotonic()
        return Line(
            round=round_.number,
            seconds=round(self._last_close - opened, 6),
            workers=list(updates),
            rejected=dict(sorted(round_.rejected.items())),
            missing=sorted(round_.unanswered),
            bytes_up=round_.bytes_up,
            bytes_down=round_.bytes_down,
            train_loss=losses.get(""),
            holdout={**holdout},
        )

    def _save(self, mean: Iterable[Bytes]) -> tuple[Blob, Step | None, Blob | None]:
        """Under compression, the next global is as near the mean as one difference gets."""
        store, base, residual = self.store, self.progress.head.blob, self.progress.residual
        if not self._codec:
            return store.put(mean), None, None
        owed = store.path(residual) if residual else None
        difference, residual = self._codec.encode(store.path(base), mean, owed, store.put)
        step = Step(base=base, difference=store.put(difference), bits=self._codec.bits)
        blob = store.put(self._codec.apply(store.path(base), store.path(step.difference)))
        return blob, step, residual

    def _mean(self, round_: Round, updates: dict[str, pb.Update]) -> Iterable[Bytes]:
        members, start = self.progress.members, self.store.path(self.progress.head.blob)
        for name, update in updates.items():
            members[name].examples = update.examples
        contributions = [
            Contribution(self.spool.path(round_.number, members[name].index), update.examples)
            for name, update in updates.items()
            if update.examples
        ]
        if contributions:
            return aggregate(self.manifest.moving, start, contributions)
        sizes = [member.examples for member in members.values()]
        if not any(sizes) and (None not in sizes or round_.number == self.job.rounds):
            raise Halted(
                "every site is empty, with no training examples",
                "Check each worker's --data and the task's train_data().",
            )
        return read_chunks(start)

    def _score(self, blob: Blob, number: int) -> dict[str, float]:
        return self._holdout.score(self.store.path(blob), number) if self._holdout else {}
