"""The task that users write."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fedstride.common.errors import SharedError, users_code
from fedstride.common.site import Site
from fedstride.common.storage import files

type Data = Dataset[Any] | DataLoader[Any]
type Counted = tuple[Any, int]
"""A batch, and its number of examples."""


class Task(ABC):
    """Built as `YourTask(**job.options)` on the coordinator and on every worker."""

    description: Mapping[str, Mapping[str, Any]] = {}
    """The pooled statistics of each column of `describe`, from before `model` is called."""

    @abstractmethod
    def model(self) -> nn.Module:
        """A new model. The coordinator's gives the initial weights, unless the job names some."""

    @abstractmethod
    def train_data(self, site: Site) -> Data:
        """A Dataset, which is batched and shuffled for you, or a DataLoader."""

    def test_data(self, site: Site) -> Data | None:
        """Data on which the site scores each global."""
        return None

    def holdout_data(self) -> Data | None:
        """Data on which the coordinator scores each global."""
        return None

    def describe(self, site: Site) -> Mapping[str, Any]:
        """Columns of numbers, dates or texts by name, of which the job gathers statistics first."""
        return {}

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The batch's mean loss."""
        return nn.functional.cross_entropy(*_predict(model, batch))

    def optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        """The optimiser, which is made anew each round. `local.keep_optimizer` keeps its state."""
        return torch.optim.SGD(parameters, lr=lr)

    def begin_round(self, model: nn.Module, number: int, rounds: int) -> None:  # noqa: B027
        """Before a site trains round `number` (from 1) of `rounds`, with the global loaded."""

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

    def outputs(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """For pooled scores: the batch's logits or predicted values, and its targets."""
        outputs, targets = _predict(model, batch, "outputs")
        are_shares = targets.is_floating_point() and not overrides(self, "loss")  # of each class
        return outputs, targets.argmax(1) if are_shares else targets

    def pooled_metrics(self) -> Mapping[str, Any]:
        """New torchmetrics objects by name, which are updated with `outputs` and pooled."""
        return {}

    def save(self, model: nn.Module, folder: Path) -> None:  # noqa: B027
        """At the end, on the coordinator and at each site: write the model in your own form."""


def overrides(task: Task, method: str) -> bool:
    return getattr(type(task), method) is not getattr(Task, method)


def _predict(model: nn.Module, batch: Any, method: str = "loss") -> tuple[Tensor, Tensor]:
    if not isinstance(batch, (tuple, list)) or len(batch) != 2:
        raise SharedError(
            f"The default {method} takes (inputs, labels) batches, and this "
            f"{type(batch).__name__} is not one. Define {method}(self, model, batch) in your task."
        )
    inputs, labels = batch
    return model(inputs), labels


def save_whole(task: Task, model: nn.Module, folder: Path) -> None:
    """Has the task write the model into `folder`, which appears whole or not at all."""
    draft = files.draft_of(folder)
    for stale in (folder, draft):
        files.remove_folder(stale)
    files.make_folder(draft)
    with users_code():
        task.save(model.eval(), draft)
    files.sync(*draft.rglob("*"), draft)
    draft.replace(folder)
    files.sync(folder.parent)
