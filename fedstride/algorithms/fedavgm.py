"""FedAvgM (Hsu et al. 2019): momentum at the coordinator. Nesterov's is DiLoCo's outer step."""

from fedstride.common.algorithm import Block
from fedstride.common.tensors.dtypes import Array
from fedstride.worker.stride import Stride


class FedAvgM(Stride):
    keeps = ("velocity",)

    def __init__(self, lr: float, momentum: float, nesterov: bool, worker_momentum: float) -> None:
        super().__init__(worker_momentum)
        self._lr, self._momentum, self._nesterov = lr, momentum, nesterov

    def combine(self, block: Block) -> Array:
        move, velocity = block.mean - block.start, block.kept["velocity"]
        velocity[:] = self._momentum * velocity + move
        step = move + self._momentum * velocity if self._nesterov else velocity
        return block.start + self._lr * step
