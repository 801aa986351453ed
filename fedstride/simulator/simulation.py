"""Drives a run with simulated sites, which are always up and never late."""

import time
from collections.abc import Iterator
from pathlib import Path

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.common.privacy.accounting import SPENT
from fedstride.common.site import Site
from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob, map_file
from fedstride.coordinator.rounds.round import Wait
from fedstride.coordinator.run.actions import AddNoise, Aggregate, Notify, Spooled, Withdraw
from fedstride.coordinator.run.executor import Executor
from fedstride.proto import federation_pb2 as pb
from fedstride.simulator.pool import Pool
from fedstride.simulator.site_runner import Answer, SiteWork
from fedstride.worker.training.hooks import Inputs


class Simulation:
    def __init__(self, executor: Executor, pool: Pool, data: list[Path]) -> None:
        self._executor, self._pool, self._data = executor, pool, data
        self.run, self._scheduler = executor.run, executor.run.scheduler
        count, roster = self.run.job.workers.count, self._scheduler.roster
        if len(roster.members) > count:
            raise FedstrideError(
                f"The run in {executor.store.folder.path} has more than workers.count = {count} "
                "sites. Use another --state folder for a new run."
            )
        for index in range(count):
            roster.join(f"site-{index}", index, now=0)
        self._site_states = SiteStates(executor)
        pool.open_session(self._scheduler.assignments.run_info("", 0).SerializeToString())

    def rounds(self) -> Iterator[None]:
        """Pauses after each round."""
        outcome, finished = None, self.run.state.round
        while action := self.run.advance(time.monotonic(), outcome):
            outcome = None
            match action:
                case Wait():
                    if finished != (finished := self.run.state.round):
                        yield
                    self._answer()
                case Notify() | Withdraw():
                    pass
                case _:
                    if isinstance(action, (AddNoise, Aggregate)):
                        self._round_off(action.updates)
                    outcome = self._executor.perform(action)

    def _answer(self) -> None:
        scheduler = self._scheduler
        if scheduler.end is not None:
            scheduler.roster.dismissed.update(scheduler.roster.members)
            return
        assert scheduler.round and scheduler.round.unanswered
        for work, answer in self._pool.play(list(map(self._site_work, scheduler.round.unanswered))):
            self._hear(work.site.name, answer)

    def _site_work(self, name: str) -> SiteWork:
        store, index = self._executor.store, self._scheduler.roster.members[name]
        assignment, count = self._scheduler.directive(name).assignment, self.run.job.workers.count
        self._scheduler.note_download(_download_size(assignment))
        return SiteWork(
            Site(name, self._data[index] if self._data else None, index, count),
            assignment.SerializeToString(),
            self._site_states.inputs(assignment),
            store.path(self.run.state.model.frozen),
            self._executor.spool.path(assignment.round_id.round, index),
            store.folder.checkpoints,
        )

    def _hear(self, name: str, answer: Answer) -> None:
        scheduler, update = self._scheduler, pb.Update.FromString(answer.update)
        assert scheduler.round
        self._charge(name, update, answer)
        if scheduler.offer(name, update):
            return
        scheduler.round.bytes_up += scheduler.assignments.update_size * bool(update.examples)
        if answer.defect:
            scheduler.reject(name, answer.defect, update)
        else:
            scheduler.accept(name, update, answer.move)
            scheduler.round.seconds[name] = answer.seconds

    def _charge(self, name: str, update: pb.Update, answer: Answer) -> None:
        guarantee = self.run.job.privacy.per_example
        if guarantee and answer.cost and update.examples:
            member = self.run.state.members.sites[name]
            if (ledger := member.ledger.plus(*answer.cost)).is_within(guarantee):
                member.ledger, update.epsilon = ledger, ledger.epsilon(guarantee.delta)
            else:
                update.defect = SPENT

    def _round_off(self, updates: object) -> None:
        """Put masked updates into fixed point. Masks cancel exactly, so none need be made."""
        spool = self._executor.spool
        if isinstance(updates, Spooled) and spool.fixed_point:
            start = self._executor.store.path(self.run.state.model.head.blob)
            for index, share in updates.shares.items():
                path = spool.path(updates.number, index)
                words = b"".join(spool.fixed_point.encode(start, [map_file(path)], share, []))
                files.write_file(path, words, durable=False)


def _download_size(assignment: pb.Assignment) -> int:
    """What a worker would fetch, whose newest global is its anchor."""
    size, steps = assignment.start.size, assignment.deltas
    for index, step in enumerate(steps):
        if step.base == assignment.anchor.blob:
            size = sum(later.difference.size for later in steps[index:])
    return size + assignment.shared.size


class SiteStates:
    def __init__(self, executor: Executor) -> None:
        self._store, self._is_anchored = executor.store, executor.keeps_anchors
        self._unchecked = set(executor.run.state.members.blobs(anchored=self._is_anchored))
        """What an earlier process left."""

    def inputs(self, assignment: pb.Assignment) -> Inputs:
        anchor = assignment.anchor
        state = {name: self._find(blob) for name, blob in anchor.state.items()}
        return Inputs(
            self._store.path(Blob.from_proto(assignment.start)),
            self._find(anchor.blob) if self._is_anchored else None,
            self._find(assignment.shared),
            {name: path for name, path in state.items() if path},
        )

    def _find(self, named: pb.Blob) -> Path | None:
        if not (blob := Blob.if_named(named)):
            return None
        path = self._store.path(blob)
        if blob in self._unchecked and not blob.is_at(path):
            log.warning("%s is damaged or missing, so a site does without it for a round", path)
            return None
        self._unchecked.discard(blob)
        return path
