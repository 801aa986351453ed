"""`stride-plus`, less one part at a time."""

from fedstride.algorithms.stride_plus import StridePlus
from fedstride.common.algorithm import GlobalRound


class NoRamp(StridePlus):
    def momentum_in(self, number: int) -> float:
        return self.momentum


class NoSchedule(StridePlus):
    first_pace, cooling = 1.0, float("inf")


class NoLookAhead(StridePlus):
    def ahead_after(self, closing: GlobalRound) -> float:
        return 0.0
