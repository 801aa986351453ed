"""FedACG (Kim et al. 2024): sites train from a point ahead of the model, and are held near it."""

from fedstride.algorithms.fedprox import FedProx
from fedstride.common.algorithm import Block
from fedstride.common.tensors.dtypes import Array


class FedACG(FedProx):
    keeps = ("velocity",)
    looks_ahead = True

    def __init__(self, momentum: float, mu: float) -> None:
        super().__init__(mu)
        self._momentum = momentum

    def combine(self, block: Block) -> Array:
        velocity = block.kept["velocity"]
        velocity[:] = self._momentum * velocity + (block.mean - block.start)
        return block.mean + self._momentum * velocity
