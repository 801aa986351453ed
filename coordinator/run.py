"""One run of a job, apart from any network: what to ask of a worker, and what a round yields."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NoReturn

import torch

from fedstride.common import files, limits
from fedstride.common.arrival import Spares
from fedstride.common.blobs import CHUNK, Blob, Bytes, read_chunks
from fedstride.common.compression import Codec
from fedstride.common.errors import Halted
from fedstride.common.evaluation import weighted_means
from fedstride.common.job import Job
from fedstride.common.loading import build
from fedstride.common.logs import log
from fedstride.common.task import Task, overrides
from fedstride.common.values import to_table
from fedstride.common.weights import Weights
from fedstride.coordinator.aggregate import Contribution, aggregate
from fedstride.coordinator.divergence import Watch
from fedstride.coordinator.holdout import Holdout
from fedstride.coordinator.opening import open_run
from fedstride.coordinator.progress import Anchor, Checkpoint, Line, Member, Step
from fedstride.coordinator.publish import publish
from fedstride.coordinator.round import Round
from fedstride.coordinator.spool import Intake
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
        self.codec = Codec.named(job.transport.compression, self.manifest.moving)
        self.progress = open_run(store, job, weights)
        self.latest: Line | None = None
        self._recorded: list[Line] = []
        self.recipe = to_table(job.recipe())
        self._recipe_digest = Blob.of([self.recipe.SerializeToString()]).digest
        self._sites_evaluate = overrides(task, "test_data")
        self._watch = Watch(self.progress.first_losses)
        self._holdout = Holdout.of(task, weights, job, device, store.path(self.progress.frozen))
        if self.progress.head.round == 0:
            scores = self._score(self.progress.head.blob, 0)
            self._watch.calibrate("holdout", _losses([scores]))
        files.make_folder(store.state.spool)
        self._spares = Spares()
        store.commit(self.progress)
        self._last_close = time.monotonic()

    def begin(self, members: dict[str, int]) -> None:
        """Record who is in, so that a restart need not gather them again."""
        self._update_members(members)
        self.commit()
        self._last_close = time.monotonic()

    def assignment(self, round_: Round, name: str) -> pb.Assignment:
        progress = self.progress
        anchor = progress.members[name].anchor if name in progress.members else None
        return pb.Assignment(
            ticket=self.ticket(round_, name),
            start=progress.head.blob.to_proto(),
            train=round_.trains,
            evaluate=self._sites_evaluate,
            anchor=anchor.to_proto() if anchor else None,
            steps=[step.to_proto() for step in progress.steps],
            granted=self._is_small(self.codec.size if self.codec else self.manifest.moving.size),
        )

    def enclosure(self, assignment: pb.Assignment) -> bytes:
        """The one blob that the assignment's worker needs, if that is known and small."""
        blob = self.progress.head.blob
        if self.progress.steps:
            if assignment.anchor.round != assignment.ticket.round - 1:
                return b""
            blob = self.progress.steps[-1].difference
        return self.store.path(blob).read_bytes() if self._is_small(blob.size) else b""

    def ticket(self, round_: Round, name: str) -> pb.Ticket:
        return pb.Ticket(
            run=self.progress.run,
            lineage=self.progress.lineage,
            round=round_.number,
            attempt=round_.seats[name].attempt,
            recipe=self._recipe_digest,
        )

    def offered(self, digest: str) -> Blob | None:
        return next((blob for blob in self.progress.offered() if blob.digest == digest), None)

    def intake(self, round_: Round, index: int, *, afresh: bool) -> Intake:
        path, start = self.spool_path(round_, index), self.store.path(self.progress.head.blob)
        return Intake(path, self.manifest.moving, start, self.codec, self._spares, afresh=afresh)

    def spool_path(self, round_: Round, index: int) -> Path:
        return self.store.state.spool / f"{self.progress.lineage}-{round_.number}-{index}"

    def close(self, round_: Round, members: dict[str, int]) -> None:
        """Turn the round's accepted updates into the next global, durably."""
        # Site order, not arrival order, so that sums are the same in every run.
        updates = dict(sorted(round_.accepted.items(), key=lambda item: members[item[0]]))
        self._update_members(members)
        self._judge(round_, list(updates.values()))
        if round_.trains:
            self._advance(round_, updates)
        self.commit()
        self._spares.restock(self.store.state.spool.iterdir())

    def halt(self, round_: Round, reason: str, *, head_is_sound: bool = True) -> NoReturn:
        """Publish the last good global, and stop with advice."""
        self._record_test_scores(round_.reports.values())
        first_losses = [each.first_loss for each in round_.reports.values() if each.examples]
        good = self.progress.head
        if good.round and (not head_is_sound or self._watch.alarm("training", first_losses)):
            good = self.progress.checkpoints[-2:][0]
        self.commit()
        self.publish(good)
        advice = "run the same command to go on"
        if good is not self.progress.head:
            advice = f"go back with `fedstride rollback {good.round}`, and {advice}"
        raise Halted(
            reason,
            f"{self.store.state.model} is the last good model, from "
            f"round {good.round}. Check the sites' data, or lower local.lr or algorithm.momentum; "
            f"then {advice}.",
        )

    def commit(self) -> None:
        self.store.commit(self.progress)
        while self._recorded:
            self.latest = self._recorded.pop(0)
            log.info("round %d/%d: %s", self.latest.round, self.job.rounds, self.latest.summary())

    def publish(self, checkpoint: Checkpoint) -> None:
        files.keep_only(self.store.state.spool, set())
        publish(self.store, self.progress, checkpoint, self.store.state.model)

    def _is_small(self, size: int) -> bool:
        """So small that a whole round's worth fits the memory set aside for transfers."""
        chosen = self.job.workers.per_round or self.job.workers.count
        return size <= CHUNK and chosen * size <= limits.TRANSFERS * CHUNK

    def _update_members(self, members: dict[str, int]) -> None:
        known = self.progress.members
        self.progress.members = {
            name: known.get(name) or Member(index=index) for name, index in members.items()
        }

    def _judge(self, round_: Round, updates: list[pb.Update]) -> None:
        trained = [update for update in updates if update.examples]
        test_losses = _losses(update.test for update in updates)
        self._watch.calibrate("training", (update.first_loss for update in trained))
        if self.progress.head.round == 0:
            self._watch.calibrate("test", test_losses)
        if alarm := self._watch.alarm("test", test_losses):
            self.halt(round_, f"it diverged: {alarm}", head_is_sound=False)
        if alarm := self._watch.alarm("training", (update.train_loss for update in trained)):
            self.halt(round_, f"it diverged in round {round_.number}: {alarm}")
        self._record_test_scores(updates)

    def _record_test_scores(self, updates: Iterable[pb.Update]) -> None:
        if line := self.progress.unscored:
            line.test = {**weighted_means((each.test, each.test_examples) for each in updates)}
            self.progress.record(line)
            self._recorded.append(line)

    def _advance(self, round_: Round, updates: dict[str, pb.Update]) -> None:
        progress = self.progress
        start = progress.head.blob
        blob, step, residual = self._save(self._mean(round_, updates))
        holdout = self._score(blob, round_.number)
        if alarm := self._watch.alarm("holdout", _losses([holdout])):
            self.halt(round_, f"it diverged in round {round_.number}: {alarm}")

        for name, update in updates.items():
            owed = Blob.from_proto(update.residual) if update.HasField("residual") else None
            progress.members[name].anchor = Anchor(round=round_.number, blob=start, residual=owed)
        progress.add(Checkpoint(round=round_.number, blob=blob), step, residual)
        losses = weighted_means(({"": each.train_loss}, each.examples) for each in updates.values())
        opened, self._last_close = self._last_close, time.monotonic()
        line = Line(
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
        if self._sites_evaluate:
            progress.unscored = line
        else:
            progress.record(line)
            self._recorded.append(line)

    def _save(self, mean: Iterable[Bytes]) -> tuple[Blob, Step | None, Blob | None]:
        """Under compression, the next global is as near the mean as one difference gets."""
        store, base, residual = self.store, self.progress.head.blob, self.progress.residual
        if not self.codec:
            return store.put(mean), None, None
        owed = store.path(residual) if residual else None
        difference, residual = self.codec.encode(store.path(base), mean, owed, store.put)
        step = Step(base=base, difference=store.put(difference), bits=self.codec.bits)
        blob = store.put(self.codec.apply(store.path(base), store.path(step.difference)))
        return blob, step, residual

    def _mean(self, round_: Round, updates: dict[str, pb.Update]) -> Iterable[Bytes]:
        members, start = self.progress.members, self.store.path(self.progress.head.blob)
        for name, update in updates.items():
            members[name].examples = update.examples
        contributions = [
            Contribution(self.spool_path(round_, members[name].index), update.examples)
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


def _losses(scores: Iterable[Mapping[str, float]]) -> list[float]:
    return [each["loss"] for each in scores if "loss" in each]
