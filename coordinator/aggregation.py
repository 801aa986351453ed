"""Chooses how a round's updates become one: plainly, robustly, under masks or with noise."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fedstride.common.algorithm import Contributor, GlobalRound
from fedstride.common.blobs import Bytes
from fedstride.common.errors import Halted
from fedstride.common.job import Job
from fedstride.common.moves import shares
from fedstride.common.packing import Packing
from fedstride.coordinator.aggregate import Contribution, aggregate, each_block
from fedstride.coordinator.masked_mean import MaskedMean
from fedstride.coordinator.progress import Progress
from fedstride.coordinator.robust import robust_aggregate
from fedstride.coordinator.round import Round
from fedstride.coordinator.site_privacy import SitePrivacy
from fedstride.coordinator.spool import Spool
from fedstride.coordinator.store import RunStore
from fedstride.proto import federation_pb2 as pb


class Aggregate(NamedTuple):
    closing: GlobalRound
    mean: Iterable[Bytes]
    """A piece for each block."""
    updates: Sequence[Path] | None
    """Where the algorithm may read them."""


class Aggregation:
    def __init__(
        self, job: Job, store: RunStore, progress: Progress, spool: Spool, packing: Packing
    ) -> None:
        self._job, self._store, self._progress = job, store, progress
        self._spool, self._packing = spool, packing
        guarantee = job.privacy.per_site
        self.privacy = SitePrivacy(guarantee, job, store, progress, packing) if guarantee else None

    def of(self, round_: Round, updates: Mapping[str, pb.Update]) -> Aggregate | None:
        """None where the global stays as it is."""
        members, number = self._progress.members, round_.number
        trained = {name: update for name, update in updates.items() if update.examples}
        spooled = {name: self._spool.path(number, members[name].index) for name in trained}
        start = self._store.path(self._progress.head.blob)
        if self.privacy:
            if not self._progress.release:  # or else a crash came after it, and it stands
                masked = self._masked(round_, spooled, start)
                total = (
                    masked.total if masked else self.privacy.clipped_sum(start, [*spooled.values()])
                )
                self.privacy.release(start, total, list(updates))
            return self._released(number, self.privacy)
        if not trained:
            if not round_.rejected:
                self._check_for_examples(number)
            return None
        closing, settings = self._closing(number, trained), self._job.algorithm
        if masked := self._masked(round_, spooled, start):
            return Aggregate(closing, each_block(masked.block, self._packing), None)
        weights = shares(
            {name: each.examples for name, each in trained.items()}, settings.max_share
        )
        weighted = [Contribution(path, weights[name]) for name, path in spooled.items()]
        if settings.is_robust:
            return Aggregate(
                closing, robust_aggregate(self._packing, start, weighted, settings), None
            )
        return Aggregate(closing, aggregate(self._packing, start, weighted), [*spooled.values()])

    def _masked(self, round_: Round, spooled: dict[str, Path], start: Path) -> MaskedMean | None:
        fixed = self._spool.fixed_point
        return MaskedMean(fixed, round_, spooled, start) if fixed and spooled else None

    def _released(self, number: int, privacy: SitePrivacy) -> Aggregate:
        """The algorithm learns nothing of who took part."""
        assert self._progress.release
        job, path = self._job, self._store.path(self._progress.release)
        closing = GlobalRound(number, job.local.lr, [], job.workers.count, privacy.mechanism.rate)
        return Aggregate(closing, (span.read(path) for span in self._packing.blocks), None)

    def _closing(self, number: int, trained: Mapping[str, pb.Update]) -> GlobalRound:
        members = self._progress.members
        sizes = [member.examples for member in members.values() if member.examples is not None]
        contributors = [Contributor(each.examples, max(1, each.steps)) for each in trained.values()]
        total = sum(sizes) * len(members) / len(sizes)
        turnout = len(trained) / max(1, len(members) - sizes.count(0))
        return GlobalRound(number, self._job.local.lr, contributors, total, turnout)

    def _check_for_examples(self, number: int) -> None:
        sizes = [member.examples for member in self._progress.members.values()]
        if not any(sizes) and (None not in sizes or number == self._job.rounds):
            raise Halted(
                "every site is empty, with no training examples",
                "Check each worker's --data and the task's train_data().",
            )
