"""What users write: a model, each site's data, and optionally how to train and score."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fedstride.common.errors import FedstrideError
from fedstride.common.site import Site

Data: TypeAlias = Dataset[Any] | DataLoader[Any]


class Task(ABC):
    """Built as `YourTask(**job.options)` on the coordinator and on every worker."""

    @abstractmethod
    def model(self) -> nn.Module:
        """A new model. The coordinator's gives the initial weights."""

    @abstractmethod
    def train_data(self, site: Site) -> Data:
        """A Dataset, which is batched and shuffled for you, or a DataLoader."""

    def test_data(self, site: Site) -> Data | None:
        """Data on which the site scores each global."""
        return None

    def holdout_data(self) -> Data | None:
        """Data on which the coordinator scores each global."""
        return None

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The batch's mean loss."""
        return nn.functional.cross_entropy(*_predict(model, batch))

    def optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        """The optimiser, which is made anew each round."""
        return torch.optim.SGD(parameters, lr=lr)

    def metrics(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor | float]:
        """The batch's mean of each score."""
        if overrides(self, "loss"):
            return {"loss": self.loss(model, batch)}
        logits, labels = _predict(model, batch)
        loss = nn.functional.cross_entropy(logits, labels)
        if labels.is_floating_point():
            labels = labels.argmax(1)
        correct = (logits.argmax(1) == labels)[labels != -100]  # cross entropy skips -100 too
        return {"loss": loss, "accuracy": int(correct.sum()) / len(correct)} if len(correct) else {}

    def save(self, model: nn.Module, folder: Path) -> None:  # noqa: B027
        """On the coordinator, at the end: write the trained model in a form of your own."""


def overrides(task: Task, method: str) -> bool:
    return getattr(type(task), method) is not getattr(Task, method)


def _predict(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(batch, (tuple, list)) or len(batch) != 2:
        raise FedstrideError(
            f"The default loss takes (inputs, labels) batches, and this {type(batch).__name__} "
            "is not one. Define loss(self, model, batch) in your task."
        )
    inputs, labels = batch
    return model(inputs), labels
