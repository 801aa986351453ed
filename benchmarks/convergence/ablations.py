"""`stride-plus`, less one part at a time."""

from fedstride.algorithms.stride_plus import StridePlus
from fedstride.common.algorithm import Algorithm, GlobalRound


class NoRamp(StridePlus):
    def momentum_in(self, number: int) -> float:
        return self.momentum


class NoSchedule(StridePlus):
    cooling = float("inf")


class NoCorrection(StridePlus):
    finish = Algorithm.finish


class NoLookAhead(StridePlus):
    def ahead_after(self, closing: GlobalRound) -> float:
        return 0.0
