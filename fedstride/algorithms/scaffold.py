"""SCAFFOLD (Karimireddy et al. 2020), option II, with sites weighted by their examples.

Each step also moves by -lr * (c - c_i), where c_i is the site's last mean gradient and c is the
federation's. The coordinator infers each change of c_i from the update, so only c travels.
Where a site has not moved, as in a frozen parameter, both sides leave its c_i as it is.
"""

import numpy as np
import torch

from fedstride.common.algorithm import Algorithm, Block, LocalRound, widened
from fedstride.common.tensors.dtypes import Array


class Scaffold(Algorithm):
    keeps = ("shared", "total")  # c, and the sum of each site's examples * c_i

    def __init__(self, lr: float) -> None:
        self._lr = lr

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

    def combine(self, block: Block) -> Array:
        closing, control, total = block.round, block.kept["shared"], block.kept["total"]
        for site, update in zip(closing.contributors, block.updates(), strict=True):
            gradient = (block.start - update) / (site.steps * closing.local_lr)
            total += site.examples * np.where(update == block.start, 0, gradient - control)
        control[:] = total / closing.federation_examples
        move: Array = block.mean - block.start
        return block.start + self._lr * move
