"""One site's part of a round, apart from any network: score the global, then train from it."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedstride.common.accounting import Mechanism
from fedstride.common.batches import Batches, count_examples
from fedstride.common.blobs import map_file
from fedstride.common.errors import FedstrideError, users_code
from fedstride.common.evaluation import evaluate
from fedstride.common.job import Recipe
from fedstride.common.logs import log
from fedstride.common.randomness import seed_everything
from fedstride.common.site import Site
from fedstride.common.task import Task, overrides
from fedstride.common.weights import Weights
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.steering import Inputs, Steering, slow_down


class Trainer:
    cost: tuple[Mechanism, int] | None = None
    """What each round spends of the site's own privacy budget."""

    @users_code()
    def __init__(
        self,
        task: Task,
        weights: Weights,
        recipe: Recipe,
        site: Site,
        device: torch.device,
        has_batch_norm: bool,
    ) -> None:
        self._task, self._weights, self._model = task, weights, weights.model
        self._recipe, self._site, self._device = recipe, site, device
        batches = partial(Batches, batch_size=recipe.local.batch_size, device=device)
        seed_everything(recipe.seed, "data", site.index)
        self._data = task.train_data(site)
        self._train = batches(self._data, shuffle=True, no_lone_example=has_batch_norm)
        test = task.test_data(site)
        self._test = None if test is None else batches(test)
        if not (self._train.examples and len(self._train)):
            log.warning("%s has no batch of training data, so it adds nothing", site.name)

    @property
    def steps(self) -> int:
        local = self._recipe.local
        return local.steps or (local.epochs or 1) * len(self._train)

    def work(
        self,
        assignment: pb.Assignment,
        inputs: Inputs,
        steering: Steering,
        check: Callable[[], None],
    ) -> pb.Update:
        """Leaves the update's tensors in the model. `check` raises if the round has closed."""
        weights, number = self._weights, assignment.ticket.round
        update = pb.Update(ticket=assignment.ticket, manifest_digest=weights.manifest.digest)
        if assignment.evaluate and self._test and self._test.examples:
            self._begin("test", number, inputs.start, self._test)
            with users_code():
                update.test.update(evaluate(self._task, self._model, _checked(self._test, check)))
            update.test_examples = self._test.examples
            weights.refresh()
        if assignment.train and self._train.examples and len(self._train):
            self._begin("train", number, inputs.start, self._train)
            steps = self.steps
            with users_code():
                steering.begin(assignment, inputs, steps)
            batches = _checked(itertools.islice(self._epochs(), steps), check)
            update.first_loss, update.train_loss = self._descend(batches, steering)
            update.examples, update.steps = self._train.examples, steps
            update.defect = weights.refresh() or ""
        return update

    def _begin(self, purpose: str, number: int, start: Path, batches: Batches) -> None:
        self._weights.load(self._weights.manifest.moving, map_file(start))
        seed_everything(self._recipe.seed, purpose, number, self._site.index)
        batches.forget()

    @users_code()
    def _descend(self, batches: Iterable[Any], steering: Steering) -> tuple[float, float]:
        """The first batch's loss, and the mean loss."""
        self._model.train()
        parameters = self._weights.trainable()
        new = self._task.optimizer if overrides(self._task, "optimizer") else _PlainSGD
        optimizer = new(parameters, self._recipe.local.lr)
        slow_down(optimizer, steering.pace)
        losses = Losses()
        for batch in batches:
            losses.add(self._step(optimizer, batch, steering), count_examples(batch) or 1)
            steering.after_step()
        self._model.zero_grad()
        return losses.first, losses.mean()

    def _step(
        self, optimizer: "torch.optim.Optimizer | _PlainSGD", batch: Any, steering: Steering
    ) -> Tensor:
        def backward() -> Tensor:
            optimizer.zero_grad()
            loss = self._task.loss(self._model, batch)
            loss.backward()
            steering.before_step()
            return loss

        if isinstance(optimizer, torch.optim.LBFGS):  # it evaluates the loss as often as it likes
            return torch.as_tensor(optimizer.step(backward))
        loss = backward()
        optimizer.step()
        return loss

    def _epochs(self) -> Iterator[Any]:
        while True:
            is_empty = True
            for batch in self._train:
                is_empty = False
                yield batch
            if is_empty:
                raise FedstrideError("The task's training data has a length, but gave no batch.")


class _PlainSGD:
    """The default optimiser's own arithmetic. torch.optim's wrappers cost as much again."""

    def __init__(self, parameters: list[torch.nn.Parameter], lr: float) -> None:
        self._parameters, self.param_groups = parameters, [{"lr": lr}]

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def step(self) -> None:
        lr = self.param_groups[0]["lr"]
        with torch.set_grad_enabled(False):
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.add_(parameter.grad, alpha=-lr)


class Losses:
    def __init__(self) -> None:
        self.first, self._examples = 0.0, 0
        self._total: Tensor | float = 0.0

    def add(self, loss: Tensor, examples: int) -> None:
        if not self._examples:
            self.first = loss.item()
        # Reading a number from an accelerator would make every step wait for it.
        value = loss.item() if loss.is_cpu else loss.detach().float().sum()
        self._examples += examples
        # A batch whose labels are all ignored has a NaN loss, yet does the weights no harm.
        if isinstance(value, Tensor):
            self._total += value.nan_to_num(0.0, math.inf, -math.inf) * examples
        elif not math.isnan(value):
            self._total += value * examples

    def mean(self) -> float:
        return float(self._total) / max(self._examples, 1)


def _checked(batches: Iterable[Any], check: Callable[[], None]) -> Iterator[Any]:
    for batch in batches:
        check()
        yield batch
