"""The learning rate's course over a job: a linear warm-up, and then a decay towards 0."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from fedstride.common.job.schema import Local
from fedstride.worker.training.hooks import scale_rates, undo
from fedstride.worker.training.timing import StepTimer


@dataclass(frozen=True)
class Schedule:
    """One round's part of the schedule. Time is in rounds, so sites of any size keep in step."""

    local: Local
    rounds: int
    number: int
    steps: int

    def factor(self, step: float) -> float:
        """What multiplies the learning rate at this step of the round, counted from 0."""
        if self.number > self.rounds:  # fine-tuning, which the schedule would leave no rate
            return 1.0
        elapsed, warmup = self.number - 1 + step / self.steps, self.local.warmup
        if elapsed < warmup:  # by the step's end, so that the first one moves too
            return min(1.0, (elapsed + 1 / self.steps) / warmup)
        if self.local.schedule == "constant":
            return 1.0
        done = min(1.0, (elapsed - warmup) / (self.rounds - warmup))
        return 1 - done if self.local.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2

    def applied[T](
        self, optimizer: Any, steps: Iterable[T], timer: StepTimer | None = None
    ) -> Iterator[T]:
        """Yield each step's data, with the optimiser's rates scaled for that step."""
        for index, data in enumerate(steps):
            changes = scale_rates(
                optimizer, self.factor(timer.done * self.steps if timer else index)
            )
            yield data
            undo(changes)
