"""Scores a model by its task, in one pass: the means of its batches, and a tally to be pooled."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedstride.common.errors import SharedError, TaskError
from fedstride.common.scoring.names import cannot_be_averaged
from fedstride.common.scoring.tally import Tally
from fedstride.common.training.shared_forward import SharedForward
from fedstride.common.training.tallying import Tallier
from fedstride.common.training.task import Counted, Task
from fedstride.proto import federation_pb2 as pb


class Evaluation(NamedTuple):
    means: dict[str, float]
    """NaN where every batch was."""
    examples: int
    scored_examples: Mapping[str, int] = {}
    """Of each mean that covers fewer than all."""
    tally: Tally | None = None

    def add_to(self, report: pb.Update) -> None:
        report.test.update(self.means)
        report.scored_examples.update(self.scored_examples)
        report.test_examples = self.examples
        if self.tally:
            report.tally.layout, report.tally.words = self.tally.layout, self.tally.pack()


@torch.no_grad()
def evaluate(
    task: Task,
    model: nn.Module,
    batches: Iterable[Counted],
    pooled: Sequence[str] = (),
    grid: bytes = b"",
) -> Evaluation:
    """Each score's mean over the examples. A batch that gives NaN is left out of that score."""
    model.eval()
    sums: dict[str, float] = defaultdict(float)
    counts: Counter[str] = Counter()
    total, own = 0, task.pooled_metrics()
    tallier = Tallier(pooled, grid, own) if pooled or own else None
    with ExitStack() as stack:
        forward = stack.enter_context(SharedForward(model)) if tallier else None
        for batch, examples in batches:
            total += examples
            for name, value in _numbers(task.metrics(model, batch)).items():
                if name not in sums:
                    require_mean(name, "The task's metrics()")
                sums[name] += 0.0 if math.isnan(value) else value * examples
                counts[name] += 0 if math.isnan(value) else examples
            if tallier and forward:
                tallier.add(*as_pair(forward.again(task.outputs, batch), "The task's outputs()"))
    means = {name: sums[name] / counts[name] if counts[name] else math.nan for name in sorted(sums)}
    fewer = {name: count for name, count in counts.items() if count != total}
    return Evaluation(means, total, fewer, tallier.result() if tallier else None)


def require_mean(name: str, source: str) -> None:
    if remedy := cannot_be_averaged(name):
        raise SharedError(
            f"{source} gives {name}, whose mean over batches or sites is not its true value: "
            f"{remedy}."
        )


def as_pair(given: Any, source: str) -> tuple[Tensor, Tensor]:
    match given:
        case Tensor() as outputs, Tensor() as targets:
            return outputs, targets
    raise SharedError(
        f"{source} must give two tensors for each batch: logits or predicted values, and targets."
    )


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in metrics.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise TaskError("The task's metrics() must give one number for each name.") from error
