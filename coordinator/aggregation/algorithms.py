"""The coordinator's halves of the built-in algorithms, other than `stride-plus`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedstride.common.algorithm import Algorithm, Block
from fedstride.common.tensors.dtypes import Array
from fedstride.coordinator.aggregation.stride_plus import StridePlus


@dataclass
class FedAvgM(Algorithm):
    """Hsu et al. 2019: momentum on the mean move. Nesterov's is DiLoCo's outer step."""

    lr: float
    momentum: float
    nesterov: bool
    keeps = ("velocity",)

    def combine(self, block: Block) -> Array:
        move, velocity = block.mean - block.start, block.kept["velocity"]
        velocity[:] = self.momentum * velocity + move
        step = move + self.momentum * velocity if self.nesterov else velocity
        moved: Array = block.start + self.lr * step
        return moved


@dataclass
class FedAdam(Algorithm):
    """Reddi et al. 2021: the mean move drives an adaptive optimiser."""

    lr: float
    momentum: float
    beta2: float
    tau: float
    keeps = ("velocity", "variance")

    def combine(self, block: Block) -> Array:
        move = block.mean - block.start
        velocity, variance = block.kept["velocity"], block.kept["variance"]
        velocity += (1 - self.momentum) * (move - velocity)
        variance += (1 - self.beta2) * self._pull(move * move, variance)
        step = velocity / (np.sqrt(variance) + self.tau)
        moved: Array = block.start + self.lr * step
        return moved

    def _pull(self, square: Array, variance: Array) -> Array:
        return square - variance


class FedYogi(FedAdam):
    def _pull(self, square: Array, variance: Array) -> Array:
        pull: Array = square * np.sign(square - variance)
        return pull


@dataclass
class FedACG(Algorithm):
    """Kim et al. 2024: sites train from a point ahead of the model."""

    momentum: float
    keeps = ("velocity",)
    looks_ahead = True

    def combine(self, block: Block) -> Array:
        velocity = block.kept["velocity"]
        velocity[:] = self.momentum * velocity + (block.mean - block.start)
        ahead: Array = block.mean + self.momentum * velocity
        return ahead


@dataclass
class Scaffold(Algorithm):
    """Infers each change of a site's control c_i from its update, so that only c travels."""

    lr: float
    keeps = ("shared", "total")  # c, and the sum of each site's examples * c_i

    def combine(self, block: Block) -> Array:
        closing, control, total = block.round, block.kept["shared"], block.kept["total"]
        for site, update in zip(closing.contributors, block.updates(), strict=True):
            gradient = (block.start - update) / (site.steps * closing.local_lr)
            total += site.examples * np.where(update == block.start, 0, gradient - control)
        control[:] = total / closing.federation_examples
        moved: Array = block.start + self.lr * (block.mean - block.start)
        return moved


BUILT_IN: dict[str, Callable[..., Algorithm]] = {
    "stride-plus": StridePlus,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "fedacg": FedACG,
    "scaffold": Scaffold,
}
