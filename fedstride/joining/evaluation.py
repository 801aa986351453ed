"""Scores a model by a script's own `evaluate`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedstride.common.errors import FedstrideError, SharedError
from fedstride.common.training.evaluation import Evaluation, as_pair, require_mean
from fedstride.common.training.tallying import Tallier

type Evaluate = Callable[[Any], Mapping[str, Tensor | float] | Iterator[tuple[Tensor, Tensor]]]
"""Returns a dict of means. Or it yields each batch's outputs and targets, and may return one."""


@torch.no_grad()
def evaluate_script(
    model: nn.Module, evaluate: Evaluate, pooled: Sequence[str], grid: bytes
) -> Evaluation:
    """Its examples are those that were yielded, and 0 if it only returns means."""
    modes = {module: module.training for module in model.modules()}
    tallier, examples = Tallier(pooled, grid), 0
    try:
        means: Any = evaluate(model.eval())
        if pooled and not isinstance(means, Iterator):
            raise SharedError(
                "The job has pooled scores, so join's evaluate must yield each batch's outputs and "
                "targets, as in: yield model(inputs), labels"
            )
        while isinstance(means, Iterator):
            try:
                outputs, targets = as_pair(next(means), "join's evaluate")
            except StopIteration as stop:
                means = stop.value or {}
            else:
                examples += len(torch.atleast_1d(targets))
                if pooled:
                    tallier.add(outputs, targets)
    finally:
        for module, mode in modes.items():
            module.training = mode
    return Evaluation(_numbers(means), examples, tally=tallier.result() if pooled else None)


def _numbers(means: Any) -> dict[str, float]:
    try:
        numbers = {str(name): float(value) for name, value in means.items()}
    except AttributeError, TypeError, ValueError, RuntimeError:
        raise FedstrideError(
            'join\'s evaluate must return one number for each name, as in {"accuracy": 0.9}.'
        ) from None
    for name in numbers:
        require_mean(name, "join's evaluate")
    return numbers
