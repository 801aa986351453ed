"""`stride-plus` less one part at a time, and two rivals with its preconditioner."""

from fedstride.common.algorithm import GlobalRound, LocalRound
from fedstride.coordinator.aggregation import stride_plus as coordinator
from fedstride.coordinator.aggregation.algorithms import FedACG
from fedstride.worker import stride_plus as worker
from fedstride.worker.algorithms import FedProx


class StridePlus(worker.StridePlus, coordinator.StridePlus):
    """Both halves in one class, as a user's algorithm has them."""


class NoRamp(StridePlus):
    first_ramp = 1e-9


class NoSchedule(StridePlus):
    first_pace, cooling = 1.0, float("inf")


class NoLookAhead(StridePlus):
    def prepare(self, closing: GlobalRound) -> None:
        super().prepare(GlobalRound(**vars(closing) | {"turnout": 1.0}))


class NoAdamChanges(StridePlus):
    adam_betas = None


class PreconditionedFedAvg(worker.Preconditioned, coordinator.Sketching):
    pass


class PreconditionedFedACG(PreconditionedFedAvg, FedACG):
    def __init__(self, momentum: float, mu: float) -> None:
        self.momentum, self._proximal = momentum, FedProx(mu)

    def before_step(self, local: LocalRound) -> None:
        super().before_step(local)
        self._proximal.before_step(local)
