"""Scores a model, at a site or on the coordinator."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fedstride.common.batches import count_examples
from fedstride.common.errors import TaskError
from fedstride.common.task import Task


@torch.no_grad()
def evaluate(task: Task, model: torch.nn.Module, batches: Iterable[Any]) -> dict[str, float]:
    model.eval()
    return weighted_means(
        (_numbers(task.metrics(model, batch)), count_examples(batch) or 1) for batch in batches
    )


def weighted_means(scores: Iterable[tuple[Mapping[str, float], int]]) -> dict[str, float]:
    """Each score's mean over the batches or sites that report it, weighted by their examples."""
    sums: dict[str, float] = defaultdict(float)
    weights: dict[str, int] = defaultdict(int)
    for values, examples in scores:
        for name, value in values.items():
            sums[name] += value * examples
            weights[name] += examples
    return {name: sums[name] / weights[name] for name in sorted(sums) if weights[name]}


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in metrics.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise TaskError("The task's metrics() must give one number for each name.") from error
