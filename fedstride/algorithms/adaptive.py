"""FedAdam and FedYogi (Reddi et al. 2021): the mean move drives an adaptive optimiser."""

import numpy as np

from fedstride.common.algorithm import Algorithm, Block
from fedstride.common.tensors.dtypes import Array


class FedAdam(Algorithm):
    keeps = ("velocity", "variance")

    def __init__(self, lr: float, momentum: float, beta2: float, tau: float) -> None:
        self._lr, self._momentum, self._beta2, self._tau = lr, momentum, beta2, tau

    def combine(self, block: Block) -> Array:
        move = block.mean - block.start
        velocity, variance = block.kept["velocity"], block.kept["variance"]
        velocity += (1 - self._momentum) * (move - velocity)
        variance += (1 - self._beta2) * self._pull(move * move, variance)
        step: Array = velocity / (np.sqrt(variance) + self._tau)
        return block.start + self._lr * step

    def _pull(self, square: Array, variance: Array) -> Array:
        return square - variance


class FedYogi(FedAdam):
    def _pull(self, square: Array, variance: Array) -> Array:
        pull: Array = square * np.sign(square - variance)
        return pull
