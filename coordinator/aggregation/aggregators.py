"""Chooses how a round's updates become one: plainly, robustly, under masks or with noise."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fedstride.common.algorithm import GlobalRound
from fedstride.common.job.schema import Job
from fedstride.common.privacy import secure_random
from fedstride.common.storage.blobs import Blob, Bytes
from fedstride.common.tensors.dtypes import Array
from fedstride.common.tensors.packing import Packing, Span
from fedstride.coordinator.aggregation.masked import MaskedMean
from fedstride.coordinator.aggregation.mean import Contribution, aggregate, each_block, moved
from fedstride.coordinator.aggregation.robust import robust_aggregate, scales_within, sum_of_moves
from fedstride.coordinator.aggregation.spool import Spool
from fedstride.coordinator.run import actions
from fedstride.coordinator.run.state import RunState
from fedstride.coordinator.run.store import RunStore


class Aggregate(NamedTuple):
    closing: GlobalRound
    mean: Iterable[Bytes]
    """A piece for each block."""
    updates: Sequence[Path] | None
    """Where the algorithm may read them."""


class Aggregation:
    def __init__(
        self, job: Job, store: RunStore, state: RunState, spool: Spool, packing: Packing
    ) -> None:
        self._job, self._store, self._state = job, store, state
        self._spool, self._packing = spool, packing

    def of(self, action: actions.Aggregate) -> Aggregate:
        source, closing, packing = action.updates, action.closing, self._packing
        if isinstance(source, Blob):
            path = self._store.path(source)
            return Aggregate(closing, (span.read(path) for span in packing.blocks), None)
        if masked := self._masked(source):
            return Aggregate(closing, each_block(masked.block, packing), None)
        weighted, settings = self._weighted(source), self._job.algorithm
        if settings.is_robust:
            mean = robust_aggregate(packing, self._start, weighted, settings)
            return Aggregate(closing, mean, None)
        paths = [each.path for each in weighted]
        return Aggregate(closing, aggregate(packing, self._start, weighted), paths)

    def noised(self, updates: actions.Spooled, deviation: float) -> Iterator[Bytes]:
        """The sum of the clipped moves and the noise, over a number of sites that the job fixes."""
        assert self._job.privacy.per_site
        start, masked = self._start, self._masked(updates)
        paths = [] if masked else [each.path for each in self._weighted(updates)]
        scales = scales_within(self._job.privacy.per_site.clip, self._packing, start, paths)
        clipped = list(map(Contribution, paths, scales["trainable"]))

        def block(span: Span) -> Bytes:
            if span.role != "trainable":
                return span.read(start)
            total: Array = masked.total(span) if masked else sum_of_moves(span, start, clipped)
            total += deviation * secure_random.normal(span.numbers)
            return moved(span, start, total / self._job.workers.chosen)

        return each_block(block, self._packing)

    @property
    def _start(self) -> Path:
        return self._store.path(self._state.model.head.blob)

    def _weighted(self, updates: actions.Spooled) -> list[Contribution]:
        shares = updates.shares.items()
        return [Contribution(self._spool.path(updates.number, i), share) for i, share in shares]

    def _masked(self, updates: actions.Spooled) -> MaskedMean | None:
        if updates.residue is None:
            return None
        assert self._spool.fixed_point
        weighted = self._weighted(updates)
        return MaskedMean(self._spool.fixed_point, weighted, updates.residue, self._start)
