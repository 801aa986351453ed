"""Each example's own gradient, from the task's loss on a batch of that example alone.

So no example can sway another's, as it would through a loss that divides by the batch's count of
labels, or a layer that normalises over the batch. Hooks on the layers could not promise that.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.utils._pytree import tree_flatten, tree_unflatten

from fedstride.common.errors import FedstrideError
from fedstride.common.task import Task


class ExampleGradients(nn.Module):
    def __init__(self, task: Task, model: nn.Module) -> None:
        super().__init__()
        self._task, self.model, self._can_vectorise = task, model, True

    def forward(self, batch: Any) -> Tensor:
        return self._task.loss(self.model, batch)

    def of(self, batch: Any, size: int) -> list[Tensor]:
        """For each trainable parameter, a row for each example. One that is not finite gives 0."""
        values = {
            name: each.detach() for name, each in self.named_parameters() if each.requires_grad
        }
        if not size:
            return [each.new_zeros(0, *each.shape) for each in values.values()]
        rows = self._rows(values, batch, size)
        lengths = torch.stack([each.reshape(size, -1).norm(dim=1).float() for each in rows])
        if (spoiled := ~lengths.norm(dim=0).isfinite()).any():  # a NaN would outlast the noise
            rows = [each.index_fill(0, spoiled.nonzero()[:, 0], 0) for each in rows]
        return rows

    def _rows(self, values: dict[str, Tensor], batch: Any, size: int) -> list[Tensor]:
        parts, shape = tree_flatten(batch)
        if not all(torch.is_tensor(part) and part.shape[:1] == (size,) for part in parts):
            raise FedstrideError(
                "privacy.per_example needs batches of tensors, in tuples, lists or dicts, whose "
                "first dimension counts the examples."
            )

        def loss(values: dict[str, Tensor], example: list[Tensor]) -> Tensor:
            alone = tree_unflatten([part[None] for part in example], shape)
            found: Tensor = functional_call(self, values, (alone,))
            return found.sum()

        if self._can_vectorise:
            try:
                return [
                    *vmap(grad(loss), (None, 0), randomness="different")(values, parts).values()
                ]
            except RuntimeError:  # as for an LSTM, or a branch on the data; a true fault recurs
                self._can_vectorise = False
        alone = (tree_unflatten([part[row, None] for part in parts], shape) for row in range(size))
        return [torch.stack(each) for each in zip(*map(self._alone, alone), strict=True)]

    def _alone(self, batch: Any) -> tuple[Tensor, ...]:
        trainable = [each for each in self.parameters() if each.requires_grad]
        return torch.autograd.grad(self(batch), trainable, materialize_grads=True)
