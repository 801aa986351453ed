"""One site's part of a round, apart from any network: score the global, then train from it."""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from fedstride.common.errors import users_code
from fedstride.common.job.schema import Recipe
from fedstride.common.logs import log
from fedstride.common.seeds import derive
from fedstride.common.site import Site
from fedstride.common.storage.blobs import Bytes
from fedstride.common.training.batches import Batches
from fedstride.common.training.built_in import BuiltInTask, scores_of
from fedstride.common.training.evaluation import evaluate
from fedstride.common.training.loading import seed_everything
from fedstride.common.training.task import Task, overrides
from fedstride.common.training.weights import Weights, parameters_of
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.training.hooks import AlgorithmHooks, Check, Inputs
from fedstride.worker.training.losses import Losses
from fedstride.worker.training.optimizer_state import OptimizerState
from fedstride.worker.training.personal import load_inputs
from fedstride.worker.training.position import Cursor, grouped, no_batch
from fedstride.worker.training.schedule import Schedule
from fedstride.worker.training.session import LocalTrainer, training_purpose
from fedstride.worker.training.step import (
    AnyOptimizer,
    PlainSGD,
    ScalingStepper,
    Stepper,
    training_loss,
)
from fedstride.worker.training.timing import StepTimer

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
        rounds: int,
    ) -> None:
        self._task, self._weights, self._model = task, weights, weights.model
        self._recipe, self._site, self._device = recipe, site, device
        self._rounds = rounds
        self._state: dict[str, list[Bytes]] = {}
        batches = partial(Batches, batch_size=recipe.local.batch_size, device=device)
        seed_everything(recipe.seed, "data", site.index)
        self._data = task.train_data(site)
        test = task.test_data(site)
        self._train = batches(self._data, shuffle=True, no_lone_example=has_batch_norm)
        self._test = None if test is None else batches(test)
        self.cursor: Cursor | None = None
        """The place in the data, where each round would otherwise repeat the first batches."""
        self.step_seconds = 0.0
        """What a step takes on a simulation's clock, if it has one."""
        if (recipe.local.steps or recipe.local.seconds) and not self._train.is_shuffled:
            self.cursor = Cursor(self._train, derive(recipe.seed, "stream", site.index))
        is_fitted = isinstance(task, BuiltInTask) and task.fitted
        if rounds and not (is_fitted or (self._train.examples and len(self._train))):
            log.warning("%s has no batch of training data, so it adds nothing", site.name)

    @property
    def steps(self) -> int:
        local = self._recipe.local
        return local.steps or (local.epochs or 1) * math.ceil(len(self._train) / local.accumulate)

    def work(
        self, assignment: pb.Assignment, inputs: Inputs, hooks: AlgorithmHooks, check: Check
    ) -> pb.Update:
        """Score and train, and leave the update's tensors in the model."""
        weights, number = self._weights, assignment.round_id.round
        update = pb.Update(round_id=assignment.round_id, manifest_digest=weights.manifest.digest)
        if assignment.evaluate and self._test and self._test.examples:
            self._begin("test", number, inputs, self._test)
            batches, pooled = (
                _checked(self._test.counted(), check),
                scores_of(self._task, self._recipe),
            )
            with users_code():
                evaluate(self._task, self._model, batches, pooled, assignment.grid).add_to(update)
            weights.refresh()
        if assignment.probe and "loss" not in update.test and self._train.examples:
            update.first_loss, update.probed_examples = self._probe(inputs, check)
        if assignment.train and self._train.examples and len(self._train):
            self._begin(training_purpose(assignment), number, inputs, self._train)
            losses, update.steps = self._train_round(assignment, inputs, hooks, check)
            update.first_loss, update.train_loss = losses.first, losses.mean()
            update.examples = self._train.examples
            update.defect = weights.refresh() or ""
        return update

    def take_state(self) -> dict[str, list[Bytes]]:
        """Hand over what the last training carries to the site's next round, by name."""
        state, self._state = self._state, {}
        return state

    def _begin(self, purpose: str, number: int, inputs: Inputs, batches: Batches) -> None:
        load_inputs(self._weights, inputs)
        seed_everything(self._recipe.seed, purpose, number, self._site.index)
        batches.forget()

    @users_code()
    def _probe(self, inputs: Inputs, check: Check) -> tuple[float, int]:
        """The model's loss on a few training batches, which are the same for every model."""
        self._begin("probe", 0, inputs, self._train)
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
    def _train_round(
        self, assignment: pb.Assignment, inputs: Inputs, hooks: AlgorithmHooks, check: Check
    ) -> tuple[Losses, int]:
        """The losses, and the steps that were taken."""
        local, number, timer = self._recipe.local, assignment.round_id.round, None
        if local.seconds:
            timer = StepTimer(local.seconds, inputs.state.get("steps"), self.step_seconds)
        steps = timer.expected if timer else self.steps
        self._task.begin_round(self._model, number, self._rounds)
        new = self._task.optimizer if overrides(self._task, "optimizer") else PlainSGD
        optimizer = new(self._weights.trainable(), local.lr)
        with hooks.round(assignment, inputs, steps, optimizer) as round_:
            self._model.train()
            keeps = round_.keeps_optimizer if local.keep_optimizer is None else local.keep_optimizer
            kept = OptimizerState(optimizer, self._model) if keeps else None
            if kept and (saved := inputs.state.get("optimizer")):
                kept.restore(saved)
            hooks.adjust(optimizer)
            stream = _checked(self._stream(inputs), check)
            data = timer.limit(stream, round_) if timer else itertools.islice(stream, steps)
            if local.is_scheduled:
                data = Schedule(local, self._rounds, number, steps).applied(optimizer, data, timer)
            losses = self._take_steps(optimizer, data, inputs, hooks)
        for parameter in parameters_of(self._model):
            parameter.grad = None
        self._state["optimizer"] = kept.pack() if kept else []
        self._state["position"] = [self.cursor.position()] if self.cursor else []
        self._state["steps"] = [timer.state()] if timer else []
        return losses, round_.steps

    def _stream(self, inputs: Inputs) -> Iterator[Any]:
        if not self.cursor:
            return self._epochs()
        return self.cursor.resume(inputs.state.get("position"), self._recipe.local.accumulate)

    def _take_steps(
        self, optimizer: AnyOptimizer, data: Iterable[Any], inputs: Inputs, hooks: AlgorithmHooks
    ) -> Losses:
        """Take a step for each list of batches in `data`."""
        local = self._recipe.local
        kind = ScalingStepper if local.precision == "float16" else Stepper
        loss = training_loss(self._task, local, self._device)
        stepper = kind(self._model, loss, optimizer, hooks, local.clip)
        if isinstance(stepper, ScalingStepper):
            stepper.resume(self._device, inputs.state.get("loss-scale"))
        for batches in data:
            stepper.step(batches)
        self._state["loss-scale"] = stepper.state()
        return stepper.losses

    def _epochs(self) -> Iterator[Any]:
        """Each step's batches, without end."""
        while True:
            is_empty = True
            for batches in grouped(self._train.counted(), self._recipe.local.accumulate):
                is_empty = False
                yield batches
            if is_empty:
                raise no_batch()


def _checked(batches: Iterable[Any], check: Check) -> Iterator[Any]:
    for batch in batches:
        check()
        yield batch
