"""Scores a model, at a site or on the coordinator."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from fedstride.common.errors import TaskError
from fedstride.common.training.batches import Counted
from fedstride.common.training.task import Task


class Evaluation(NamedTuple):
    means: dict[str, float]
    """NaN where every batch was."""
    examples: int
    scored_examples: dict[str, int]
    """Of each mean that covers fewer than all."""


@torch.no_grad()
def evaluate(task: Task, model: torch.nn.Module, batches: Iterable[Counted]) -> Evaluation:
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
