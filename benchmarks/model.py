"""The work's model as a torch module, apart from `work` so that not every process needs torch."""

import torch

from benchmarks.work import TENSORS


class Model(torch.nn.Module):
    def __init__(self, values_per_tensor: int) -> None:
        super().__init__()
        self.values_per_tensor = values_per_tensor
        self.tensors = torch.nn.ParameterList(
            torch.nn.Parameter(torch.zeros(values_per_tensor)) for _ in range(TENSORS)
        )

    @torch.no_grad()
    def add_one(self) -> None:
        for tensor in self.tensors:
            tensor.add_(1.0)
