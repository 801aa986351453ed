"""`stride-plus`, less one part at a time."""

from fedstride.common.algorithm import GlobalRound
from fedstride.coordinator.aggregation import algorithms as coordinator
from fedstride.worker import algorithms as worker


class StridePlus(worker.StridePlus, coordinator.StridePlus):
    """Both halves in one class, as a user's algorithm has them."""


class NoRamp(StridePlus):
    def momentum_in(self, number: int) -> float:
        return self.momentum


class NoSchedule(StridePlus):
    first_pace, cooling = 1.0, float("inf")


class NoLookAhead(StridePlus):
    def ahead_after(self, closing: GlobalRound) -> float:
        return 0.0
