"""The workers' halves of the built-in algorithms, other than `stride` and `stride-plus`."""

from collections.abc import Callable

import torch

from fedstride.common.algorithm import Algorithm, LocalRound
from fedstride.common.job.schema import AlgorithmSettings
from fedstride.common.loading import algorithm_factory
from fedstride.common.training.weights import widened
from fedstride.worker.stride import Stride
from fedstride.worker.stride_plus import StridePlus


class FedProx(Algorithm):
    """Li et al. 2020: each site's loss gains mu / 2 * |w - global| ** 2."""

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


class Scaffold(Algorithm):
    """Karimireddy et al. 2020, option II: each step also moves by -lr * (c - c_i).

    c_i is the site's last mean gradient, and c is the federation's. Where a site has not moved,
    as in a frozen parameter, its c_i stays as it is.
    """

    def begin(self, local: LocalRound) -> None:
        zeros = [torch.zeros_like(widened(each)) for each in local.parameters]
        self._bias = local.minus(local.memory or zeros, local.shared or zeros)  # c_i - c

    def after_step(self, local: LocalRound) -> None:
        # Not added to the gradient, which an adaptive optimiser would rescale. For SGD it is alike.
        if moving := [index for index in range(len(self._bias)) if index not in local.frozen]:
            parameters = [local.parameters[index] for index in moving]
            torch._foreach_add_(parameters, [self._bias[index] for index in moving], alpha=local.lr)

    def finish(self, local: LocalRound) -> list[torch.Tensor]:
        descent = local.minus(local.start, local.parameters)
        torch._foreach_add_(self._bias, descent, alpha=1 / (local.steps * local.lr))
        for index, control in enumerate(self._bias):
            earlier = local.memory[index] if local.memory else 0
            control.copy_(torch.where(descent[index] == 0, earlier, control))
        return self._bias


BUILT_IN: dict[str, Callable[..., Algorithm]] = {
    "stride": Stride,
    "stride-plus": StridePlus,
    "fedavgm": lambda worker_momentum: Stride(worker_momentum),
    "fedprox": FedProx,
    "fedacg": FedProx,
    "scaffold": Scaffold,
}


def imported_algorithm(settings: AlgorithmSettings) -> Callable[[], Algorithm]:
    """What builds the workers' half of the job's algorithm."""
    return algorithm_factory(settings, BUILT_IN)
