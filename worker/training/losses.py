"""The mean of a round's training losses."""

import math

from torch import Tensor


class Losses:
    """Averages losses, but not a NaN, which a batch gives when all its labels are ignored."""

    def __init__(self) -> None:
        self.first, self._has_first = 0.0, False
        self._total: Tensor | float = 0.0
        self._examples: Tensor | int = 0

    def add(self, loss: Tensor, examples: int) -> None:
        if not self._has_first:
            self.first = loss.item()
            self._has_first = not math.isnan(self.first)
        if not loss.is_cpu:  # reading a number from an accelerator would make every step wait
            value = loss.detach().float().sum()
            self._total += value.nan_to_num(0.0, math.inf, -math.inf) * examples
            self._examples += ~value.isnan() * examples
        elif not math.isnan(number := loss.item()):
            self._total += number * examples
            self._examples += examples

    def mean(self) -> float:
        """The mean loss: NaN if every batch's was, and 0 if there were none."""
        return float(self._total) / int(self._examples) if self._examples else self.first
