"""FedProx (Li et al. 2020): each site's loss gains mu / 2 * |w - global| ** 2."""

from fedstride.common.algorithm import Algorithm, LocalRound


class FedProx(Algorithm):
    def __init__(self, mu: float) -> None:
        self._mu = mu

    def before_step(self, local: LocalRound) -> None:
        drifts = local.minus(local.parameters, local.start)
        for parameter, drift in zip(local.parameters, drifts, strict=True):
            if parameter.grad is not None:
                parameter.grad.add_(drift, alpha=self._mu)
