"""Differential privacy for each site, against whoever sees the model.

Each move is clipped, all weigh alike, and their sum is divided by a number that the job fixes.
So one site moves the result by at most clip / that number, whoever else takes part.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from fedstride.common import chance
from fedstride.common.accounting import calibrate
from fedstride.common.blobs import Bytes
from fedstride.common.job import Job
from fedstride.common.numbers import Array
from fedstride.common.packing import Packing, Span
from fedstride.common.privacy_settings import Guarantee
from fedstride.coordinator.aggregate import Contribution, each_block, moved
from fedstride.coordinator.progress import Progress
from fedstride.coordinator.robust import scales_within, sum_of_moves
from fedstride.coordinator.round import Draw
from fedstride.coordinator.store import RunStore


class SitePrivacy:
    def __init__(
        self, guarantee: Guarantee, job: Job, store: RunStore, progress: Progress, packing: Packing
    ) -> None:
        self._guarantee, self._store, self._progress = guarantee, store, progress
        self._packing, self._expected = packing, job.workers.chosen
        self.mechanism = calibrate(guarantee, self._expected / job.workers.count, job.rounds)

    @property
    def epsilon(self) -> float:
        return self._progress.ledger.epsilon(self._guarantee.delta)

    @property
    def is_spent(self) -> bool:
        """Whether one more round would be too many."""
        is_affordable = self._progress.ledger.plus(self.mechanism, 1).is_within(self._guarantee)
        return not (is_affordable or self._progress.release)

    def draw(self, members: Sequence[str]) -> Draw | None:
        """Not from the job's seed: sampling only adds privacy if nobody can tell who was in."""
        if self._progress.release:  # a crash came after it, and it is of these sites
            return Draw(self._progress.survivors, quorum=0)
        if self.mechanism.rate == 1:
            return None
        chosen = chance.sample(len(members), self.mechanism.rate)
        return Draw([members[index] for index in chosen], quorum=0)

    def clipped_sum(self, start: Path, paths: Sequence[Path]) -> Callable[[Span], Array]:
        scales = scales_within(self._guarantee.clip, self._packing, start, paths)["trainable"]
        return lambda span: sum_of_moves(span, start, list(map(Contribution, paths, scales)))

    def release(self, start: Path, total: Callable[[Span], Array], names: list[str]) -> None:
        """Noise the `total` of the clipped moves, and charge for it, durably."""
        deviation = self.mechanism.noise * self._guarantee.clip

        def noised(span: Span) -> Bytes:
            if span.role != "trainable":
                return span.read(start)
            noise = deviation * chance.normal(span.numbers)
            return moved(span, start, (total(span) + noise) / self._expected)

        self._progress.release = self._store.put(each_block(noised, self._packing))
        self._progress.survivors = names
        self._progress.ledger = self._progress.ledger.plus(self.mechanism, 1)
        self._store.record(self._progress)
