"""What one run of one contender gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from benchmarks.processes import Process
from benchmarks.work import Work


class UnsupportedError(Exception):
    """The contender cannot do this work. The message is the reason that the report prints."""


@dataclass(frozen=True)
class Measurement:
    round_seconds: list[float]  # every round after the first
    first_round_seconds: float  # from the first command to the end of round 1
    coordinator_peak_mb: float
    worker_peak_mb: float  # the largest worker's
    coordinator_later_mb: float = 0  # its peak without the processes that ended before round 1 did

    @classmethod
    def of_run(
        cls,
        work: Work,
        started: float,
        round_ends: Sequence[float],
        coordinator: Process,
        workers: Sequence[Process],
    ) -> Measurement:
        """Times are from `time.time()`, the one clock that a peer's log shares with us."""
        if len(round_ends) != work.rounds:
            raise ValueError(f"{len(round_ends)} rounds ended, not {work.rounds}")
        return cls(
            round_seconds=[end - start for start, end in pairwise(round_ends)],
            first_round_seconds=round_ends[0] - started,
            coordinator_peak_mb=coordinator.peak_mb,
            worker_peak_mb=max(worker.peak_mb for worker in workers),
        )
