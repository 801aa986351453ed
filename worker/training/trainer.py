"""One site's part of a round, apart from any network: score the global, then train from it."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedstride.common.errors import users_code
from fedstride.common.job.schema import Recipe
from fedstride.common.logs import log
from fedstride.common.seeds import derive
from fedstride.common.site import Site
from fedstride.common.storage.blobs import map_file
from fedstride.common.training.batches import Batches
from fedstride.common.training.loading import seed_everything
from fedstride.common.training.task import Counted, Task, evaluate, overrides
from fedstride.common.training.weights import Weights
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.training.hooks import AlgorithmHooks, Check, Inputs, scale_rates
from fedstride.worker.training.position import Cursor, no_batch
from fedstride.worker.training.session import LocalTrainer

PROBE_BATCHES = 8


class Trainer(LocalTrainer):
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
        test = task.test_data(site)
        self._train = batches(self._data, shuffle=True, no_lone_example=has_batch_norm)
        self._test = None if test is None else batches(test)
        self.cursor: Cursor | None = None
        """The place in the data, where each round would otherwise repeat the first batches."""
        if recipe.local.steps and not self._train.is_shuffled:
            self.cursor = Cursor(self._train, derive(recipe.seed, "stream", site.index))
        if not (self._train.examples and len(self._train)):
            log.warning("%s has no batch of training data, so it adds nothing", site.name)

    @property
    def steps(self) -> int:
        local = self._recipe.local
        return local.steps or (local.epochs or 1) * len(self._train)

    def work(
        self, assignment: pb.Assignment, inputs: Inputs, hooks: AlgorithmHooks, check: Check
    ) -> pb.Update:
        """Score and train, and leave the update's tensors in the model."""
        weights, number = self._weights, assignment.round_id.round
        update = pb.Update(round_id=assignment.round_id, manifest_digest=weights.manifest.digest)
        if assignment.evaluate and self._test and self._test.examples:
            self._begin("test", number, inputs.start, self._test)
            with users_code():
                scores = evaluate(self._task, self._model, _checked(self._test.counted(), check))
            update.test.update(scores.means)
            update.scored_examples.update(scores.scored_examples)
            update.test_examples = scores.examples
            weights.refresh()
        if assignment.probe and "loss" not in update.test and self._train.examples:
            update.first_loss, update.probed_examples = self._probe(inputs.start, check)
        if assignment.train and self._train.examples and len(self._train):
            self._begin("train", number, inputs.start, self._train)
            steps = self.steps
            with users_code():
                hooks.begin(assignment, inputs, steps)
            position = inputs.state.get("position")
            endless = self.cursor.resume(position) if self.cursor else self._epochs()
            batches = _checked(itertools.islice(endless, steps), check)
            update.first_loss, update.train_loss = self._take_steps(batches, hooks)
            update.examples, update.steps = self._train.examples, steps
            update.defect = weights.refresh() or ""
        return update

    def _begin(self, purpose: str, number: int, start: Path, batches: Batches) -> None:
        self._weights.load(self._weights.manifest.moving, map_file(start))
        seed_everything(self._recipe.seed, purpose, number, self._site.index)
        batches.forget()

    @users_code()
    def _probe(self, start: Path, check: Check) -> tuple[float, int]:
        """The model's loss on a few training batches, which are the same for every model."""
        self._begin("probe", 0, start, self._train)
        losses, needs_training_mode = Losses(), False
        for batch, examples in _checked(self._train.spread(PROBE_BATCHES), check):
            if not needs_training_mode:
                try:
                    with torch.no_grad():
                        losses.add(self._task.loss(self._model.eval(), batch), examples)
                except Exception:  # as for a detector, or a loss that holds a gradient
                    needs_training_mode = True
            if needs_training_mode:
                losses.add(self._task.loss(self._model.train(), batch), examples)
        self._weights.refresh()
        return losses.mean(), self._train.examples * bool(len(self._train))

    @users_code()
    def _take_steps(self, batches: Iterable[Counted], hooks: AlgorithmHooks) -> tuple[float, float]:
        """Take a step for each batch. Returns the first batch's loss, and the mean loss."""
        self._model.train()
        parameters = self._weights.trainable()
        new = self._task.optimizer if overrides(self._task, "optimizer") else _PlainSGD
        optimizer = new(parameters, self._recipe.local.lr)
        scale_rates(optimizer, hooks.pace)
        losses, self._wants_closure = Losses(), False
        for batch, examples in batches:
            losses.add(self._step(optimizer, batch, hooks), examples)
            hooks.after_step()
        self._model.zero_grad()
        return losses.first, losses.mean()

    def _step(
        self, optimizer: "torch.optim.Optimizer | _PlainSGD", batch: Any, hooks: AlgorithmHooks
    ) -> Tensor:
        def backward() -> Tensor:
            optimizer.zero_grad()
            loss = self._task.loss(self._model, batch)
            loss.backward()
            hooks.before_step()
            return loss

        if isinstance(optimizer, torch.optim.LBFGS):  # it evaluates the loss as often as it likes
            return torch.as_tensor(optimizer.step(backward))
        loss = backward()
        step: Callable[..., object] = optimizer.step
        if not self._wants_closure:
            try:
                step()
                return loss
            except Exception:  # no signature tells: SAM's closure has a default, and is needed
                if "closure" not in inspect.signature(step).parameters:
                    raise
                self._wants_closure = True
        step(closure=backward)
        return loss

    def _epochs(self) -> Iterator[Any]:
        while True:
            is_empty = True
            for batch in self._train.counted():
                is_empty = False
                yield batch
            if is_empty:
                raise no_batch()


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
    """Averages losses, but not a NaN, which a batch gives when all its labels are ignored."""

    def __init__(self) -> None:
        self.first, self._has_first = 0.0, False
        self._total: Tensor | float = 0.0
        self._examples: Tensor | int = 0

    def add(self, loss: Tensor, examples: int) -> None:
        if not self._has_first:
            self.first = loss.item()
            self._has_first = not math.isnan(self.first)
        if not loss.is_cpu:  # reading a number from an accelerator would make every step wait
            value = loss.detach().float().sum()
            self._total += value.nan_to_num(0.0, math.inf, -math.inf) * examples
            self._examples += ~value.isnan() * examples
        elif not math.isnan(number := loss.item()):
            self._total += number * examples
            self._examples += examples

    def mean(self) -> float:
        """The mean loss: NaN if every batch's was, and 0 if there were none."""
        return float(self._total) / int(self._examples) if self._examples else self.first


def _checked(batches: Iterable[Any], check: Check) -> Iterator[Any]:
    for batch in batches:
        check()
        yield batch
