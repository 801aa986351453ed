"""`stride`, with five additions that cost no bytes. docs/method.md explains them."""

import torch
from torch import Tensor

from fedstride.common.algorithm import Block, GlobalRound, LocalRound, widened
from fedstride.common.numbers import Array
from fedstride.worker.stride import Stride, beta_for


class StridePlus(Stride):
    keeps = ("lead",)  # the global, minus the mean that it was made from
    looks_ahead = True
    averages = True

    ramp = 2
    """Rounds until the momentum is 1/2. The first moves are large, and soon out of date."""
    first_pace = 0.5
    """Momentum multiplies the learning rate, and one that suits FedAvg should still be safe."""
    cooling = 10
    """Rounds until the pace is down by the square root of 2."""
    drift_gain, drift_decay = 0.5, 0.5

    def __init__(self, momentum: float) -> None:
        super().__init__(momentum)
        self._correction: list[Tensor] = []

    def momentum_in(self, number: int) -> float:
        return min(self.momentum, (number - 1) / (number - 1 + self.ramp))

    def ahead_after(self, closing: GlobalRound) -> float:
        """The coordinator's part of the next momentum. The lower the turnout, the older anchors."""
        return self.momentum_in(closing.number + 1) * (1 - closing.turnout)

    def begin(self, local: LocalRound) -> None:
        cooled = self.first_pace * (1 + (local.number - 1) / self.cooling) ** -0.5
        local.pace = max(cooled, 1 - self.momentum)  # below that, it would fall behind FedAvg
        ahead = local.numbers.get("ahead", 0.0)
        momentum = self.momentum_in(local.number) - ahead
        if not (local.anchor and momentum > 0):
            return
        anchors = local.anchor
        if local.memory and local.gap == 1:
            # How the sites moved on average, less how this one did, as a fading sum.
            self._correction = local.minus(local.start, local.anchor)
            torch._foreach_mul_(self._correction, self.drift_gain * (1 - ahead))
            torch._foreach_add_(self._correction, local.memory)
            # The stride itself applies it: a round moves by `momentum` times the anchor's shift.
            wide = [widened(each) for each in anchors]
            anchors = list(torch._foreach_sub(wide, self._correction, alpha=1 / momentum))
        self.aim(local, anchors, beta_for(momentum / local.gap, local.steps))

    def finish(self, local: LocalRound) -> list[Tensor] | None:
        memory = local.minus(local.start, local.parameters)
        torch._foreach_mul_(memory, self.drift_gain)
        if self._correction:
            torch._foreach_add_(memory, self._correction, alpha=self.drift_decay)
        return memory

    def combine(self, block: Block) -> Array:
        lead = block.kept["lead"]
        last_mean = block.start - lead
        lead[:] = self.ahead_after(block.round) * (block.mean - last_mean)
        return block.mean + lead

    def conclude(self, closing: GlobalRound) -> None:
        self.numbers["ahead"] = self.ahead_after(closing)
