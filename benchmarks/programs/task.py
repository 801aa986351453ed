"""The work as a fedstride task, on any of the models that the benchmarks time."""

from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedstride
from benchmarks.large_models import GPT2, ResNet18
from benchmarks.model import Model
from benchmarks.work import EXAMPLES, Work


class AddOne(fedstride.Task):
    def __init__(self, work: str, shape: str = "") -> None:
        self.work, self.shape = Work.from_argument(work), shape

    def model(self) -> nn.Module:
        if not self.shape:
            return Model(self.work.values_per_tensor)
        model = _shaped(self.shape, self.work.model_bytes)
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
        return model

    def train_data(self, site: fedstride.Site) -> TensorDataset:
        return TensorDataset(torch.zeros(EXAMPLES))

    def loss(self, model: nn.Module, batch: Any) -> torch.Tensor:
        return torch.zeros((), requires_grad=True)

    def optimizer(self, parameters: list[nn.Parameter], lr: float) -> Any:
        return _Adder(parameters)


class _Adder:
    """No torch.optim.Optimizer, whose imports the peers' workers do not pay for either."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._parameters = parameters

    def zero_grad(self) -> None:
        pass

    @torch.no_grad()
    def step(self) -> None:
        for parameter in self._parameters:
            parameter.add_(1.0)


def _shaped(shape: str, size: int) -> nn.Module:
    if shape in ("resnet18", "gpt2"):
        return (GPT2() if shape == "gpt2" else ResNet18()).model()
    count, dtype = {
        "tiny": (5000, torch.float32),
        "single": (1, torch.float32),
        "bf16": (60, torch.bfloat16),
    }[shape]
    length = size // count // dtype.itemsize
    return nn.ParameterList(nn.Parameter(torch.empty(length, dtype=dtype)) for _ in range(count))
