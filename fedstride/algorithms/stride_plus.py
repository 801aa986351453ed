"""`stride`, with four additions that cost no bytes. docs/method.md explains them."""

from fedstride.common.algorithm import Block, GlobalRound, LocalRound
from fedstride.common.tensors.dtypes import Array
from fedstride.worker.stride import Stride, beta_for


class StridePlus(Stride):
    keeps = ("lead",)  # the global, minus the mean that it was made from
    looks_ahead = True
    averages = True

    ramp = 2
    """Rounds until the momentum is 1/2. The first moves are large, and soon out of date."""
    first_pace = 0.5
    """Momentum multiplies the learning rate, and one that suits FedAvg should still be safe."""
    cooling: float = 10
    """Rounds until the pace is down by the square root of 2."""

    def momentum_in(self, number: int) -> float:
        return min(self.momentum, (number - 1) / (number - 1 + self.ramp))

    def ahead_after(self, closing: GlobalRound) -> float:
        """The coordinator's part of the next momentum. The lower the turnout, the older anchors."""
        return self.momentum_in(closing.number + 1) * (1 - closing.turnout)

    def begin(self, local: LocalRound) -> None:
        cooled = self.first_pace * (1 + (local.number - 1) / self.cooling) ** -0.5
        local.pace = max(cooled, 1 - self.momentum)  # below that, it would fall behind FedAvg
        # Workers supply only the rest, so the two parts add up whoever takes part next.
        momentum = self.momentum_in(local.number) - local.numbers.get("ahead", 0.0)
        if local.anchor and momentum > 0:
            self.aim(local, local.anchor, beta_for(momentum / local.gap, local.steps))

    def combine(self, block: Block) -> Array:
        lead = block.kept["lead"]
        last_mean = block.start - lead
        lead[:] = self.ahead_after(block.round) * (block.mean - last_mean)
        return block.mean + lead

    def conclude(self, closing: GlobalRound) -> None:
        self.numbers["ahead"] = self.ahead_after(closing)
