"""Scores a model at a site that runs its own loop, and adds up the scores of the site's ranks."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fedstride.common.errors import FedstrideError, SharedError
from fedstride.common.scoring.tally import Tally, describe
from fedstride.common.training.evaluation import Evaluation, as_pair, require_mean
from fedstride.common.training.tallying import Tallier
from fedstride.joining.ranks import Ranks
from fedstride.proto import federation_pb2 as pb

type Evaluate = Callable[[Any], Mapping[str, Tensor | float] | Iterator[tuple[Tensor, Tensor]]]
"""Returns a dict of means. Or it yields each batch's outputs and targets, and may return one."""


class Scorer:
    """What one rank finds in one pass over its test data."""

    def __init__(self, pooled: Sequence[str], grid: bytes, is_among_ranks: bool) -> None:
        self.tallier = Tallier(pooled, grid) if pooled else None
        self.means: dict[str, float] | None = None
        """Set when the pass is over."""
        self.examples = 0
        self.checksums = [0.0, 0.0]
        """Sums over the batches' tensors, which tell whether two ranks had the same data."""
        self._is_among_ranks = is_among_ranks

    def count(self, examples: int, batch: Any) -> None:
        self.examples += examples
        for leaf in tree_leaves(batch) if self._is_among_ranks else ():
            if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
                sizes = leaf.float().nan_to_num(0, 0, 0).abs()
                self.checksums[0] += float(sizes.sum())
                self.checksums[1] += float(sizes.sqrt().sum())

    def result(self) -> Evaluation | None:
        if self.means is None:
            return None
        tally = self.tallier.result() if self.tallier else None
        return Evaluation(self.means, self.examples, tally=tally)


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@torch.no_grad()
def evaluate_script(model: nn.Module, evaluate: Evaluate, scorer: Scorer) -> None:
    """Score by a script's `evaluate`. One that only returns means counts no examples."""
    with in_eval_mode(model):
        means: Any = evaluate(model)
        if scorer.tallier and not isinstance(means, Iterator):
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
                scorer.count(len(torch.atleast_1d(targets)), (outputs, targets))
                if scorer.tallier:
                    scorer.tallier.add(outputs, targets)
    scorer.means = _numbers(means)


def site_evaluation(scorer: Scorer, ranks: Ranks) -> Evaluation | None:
    """Add up the ranks that had different data. If none counted examples, rank 0's means stand."""
    own, report = scorer.result(), pb.Update()
    if not ranks.are_several:
        return own
    if own:
        own.add_to(report)
    reports = map(pb.Update.FromString, ranks.gather(report.SerializeToString()))
    checksums = ranks.gather(json.dumps([scorer.examples, *scorer.checksums]).encode())
    shards: list[pb.Update] = []
    seen: list[list[float]] = []
    for each, sums in zip(reports, map(json.loads, checksums), strict=True):
        # The tolerance allows for another order of summing.
        if each.test_examples and not any(np.allclose(sums, x, 1e-6, 0) for x in seen):
            shards.append(each)
            seen.append(sums)
    if not (own and shards):
        return own
    means = {name: _mean(name, shards) for name in sorted({x for y in shards for x in y.test})}
    tallies = [Tally.unpack(x.tally.layout, x.tally.words) for x in shards if x.tally.layout]
    examples = sum(shard.test_examples for shard in shards)
    return Evaluation(means, examples, {}, _added(tallies) if tallies else None)


def _mean(name: str, shards: list[pb.Update]) -> float:
    parts = [(shard.test[name], shard.test_examples) for shard in shards if name in shard.test]
    return math.sumprod(*zip(*parts, strict=True)) / sum(count for _, count in parts)


def _added(tallies: list[Tally]) -> Tally:
    if len(layouts := {tally.layout for tally in tallies}) > 1:
        kinds = " and ".join(sorted(map(describe, layouts)))
        raise SharedError(f"The ranks' outputs must be of one kind, but they have {kinds}.")
    total = Tally(tallies[0].layout, np.sum([tally.words for tally in tallies], axis=0))
    for name, part in total.parts().items():
        if name in ("many_rows", "not_finite", "logits", "thresholded"):  # these count sites
            part.clip(max=1, out=part)
    return total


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
