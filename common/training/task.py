"""The task that users write, and the scoring of a model by it."""

import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fedstride.common.errors import FedstrideError, TaskError
from fedstride.common.site import Site

type Data = Dataset[Any] | DataLoader[Any]
type Counted = tuple[Any, int]
"""A batch, and its number of examples."""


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


class Evaluation(NamedTuple):
    means: dict[str, float]
    """NaN where every batch was."""
    examples: int
    scored_examples: dict[str, int]
    """Of each mean that covers fewer than all."""


@torch.no_grad()
def evaluate(task: Task, model: nn.Module, batches: Iterable[Counted]) -> Evaluation:
    """Each score's mean over the examples. A batch that gives NaN is left out of that score."""
    model.eval()
    sums: dict[str, float] = defaultdict(float)
    counts: Counter[str] = Counter()
    total = 0
    for batch, examples in batches:
        total += examples
        for name, value in _numbers(task.metrics(model, batch)).items():
            sums[name] += 0.0 if math.isnan(value) else value * examples
            counts[name] += 0 if math.isnan(value) else examples
    means = {name: sums[name] / counts[name] if counts[name] else math.nan for name in sorted(sums)}
    return Evaluation(means, total, {name: n for name, n in counts.items() if n != total})


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in metrics.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise TaskError("The task's metrics() must give one number for each name.") from error
