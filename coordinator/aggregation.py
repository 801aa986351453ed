"""Chooses how a round's updates become one: plainly, robustly, under masks or with noise."""

from collections.abc import Callable, Iterable, Mapping, Sequence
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

    def of(
        self, round_: Round, updates: Mapping[str, pb.Update], commit: Callable[[], None]
    ) -> Aggregate | None:
        """None where the global stays as it is."""
        job, members, number = self._job, self._progress.members, round_.number
        trained = {name: update for name, update in updates.items() if update.examples}
        spooled = {name: self._spool.path(number, members[name].index) for name in trained}
        paths, cap = list(spooled.values()), job.algorithm.max_share
        start, masked = self._store.path(self._progress.head.blob), None
        if not (trained or self.privacy):
            self._check_for_examples(number)
            return None
        if trained and self._spool.fixed_point:
            masked = MaskedMean(self._spool.fixed_point, round_, spooled, start, cap)
        if self.privacy:
            if not self._progress.release:  # or else a crash came after it, and it stands
                total = masked.total if masked else self.privacy.clipped_sum(start, paths)
                self.privacy.release(start, total)
                commit()
            return self._released(number, self.privacy)
        weights = shares({name: update.examples for name, update in trained.items()}, cap).values()
        weighted, closing = list(map(Contribution, paths, weights)), self._closing(number, trained)
        if masked:
            return Aggregate(closing, each_block(masked.block, self._packing), None)
        if job.algorithm.is_robust:
            mean = robust_aggregate(self._packing, start, weighted, job.algorithm)
            return Aggregate(closing, mean, None)
        return Aggregate(closing, aggregate(self._packing, start, weighted), paths)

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
