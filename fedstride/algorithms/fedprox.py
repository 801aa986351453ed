"""FedProx (Li et al. 2020): each site's loss gains mu / 2 * |w - global| ** 2."""

from fedstride.common.algorithm import Algorithm, LocalRound


class FedProx(Algorithm):
    def __init__(self, mu: float) -> None:
        self._mu = mu

    def before_step(self, local: LocalRound) -> None:
        drifts = local.minus(local.parameters, local.start)
        for index, drift in enumerate(drifts):
            if (gradient := local.parameters[index].grad) is None or index in local.frozen:
                continue
            if gradient.is_sparse:  # it stays so, as SparseAdam needs, with every row that moved
                drift = drift.to(gradient.dtype).to_sparse(gradient.sparse_dim())
            gradient.add_(drift, alpha=self._mu)
