"""Federates a Hugging Face trainer: `Trainer(..., callbacks=[Join(...)])`."""

import sys
import traceback
from functools import partial
from typing import Any

from torch import Tensor

from fedstride.common.errors import requiring_extra
from fedstride.joining.callback_loop import CallbackLoop, batch_size, length

with requiring_extra("huggingface"):
    from transformers import (
        Trainer,
        TrainerCallback,
        TrainerControl,
        TrainerState,
        TrainingArguments,
    )
    from transformers.trainer_pt_utils import find_batch_size

_KEY = "fedstride"  # in a checkpoint's trainer_state.json


class Join(TrainerCallback):
    """Takes the keyword arguments of `fedstride.join`. By default a round is an epoch."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._loop: CallbackLoop | None = None
        self._trainer: Any = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if (trainer := _calling_trainer()) is not self._trainer:
            self._trainer = trainer
            trainer.training_step = partial(self._train_batch, trainer.training_step)
        self._loader, accumulation = given["train_dataloader"], args.gradient_accumulation_steps
        batches = length(self._loader)
        self._index, self._loads_best = 0, args.load_best_model_at_end
        if batches and not args.ignore_data_skip:
            self._index = state.global_step % -(-batches // accumulation) * accumulation
        self._shares: list[tuple[Tensor, int]] = []
        self._loop = CallbackLoop(
            given["model"],
            given["optimizer"],
            [self._loader],
            accumulation,
            batches,
            **self._options,
        )
        self._loop.begin(_callbacks(state).get(_KEY, {}))
        self._update_trainer(args, state, control)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """Before the trainer evaluates and saves, so that it does so with the new global."""
        assert self._loop
        if self._shares:
            self._loop.report(*map(sum, zip(*self._shares, strict=True)))
            self._shares = []
        self._loop.count_step()
        self._loop.next_round_if_due()
        self._update_trainer(args, state, control)

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._index = 0

    def on_train_end(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        assert self._loop
        self._loop.end()
        self._loop, args.load_best_model_at_end = None, self._loads_best

    def _update_trainer(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl
    ) -> None:
        """Tells the trainer where the job stands."""
        assert self._loop
        _callbacks(state)[_KEY] = self._loop.progress
        if not self._loop.round:  # no checkpoint may replace the final model
            control.should_training_stop, args.load_best_model_at_end = True, False

    def _train_batch(
        self, step: Any, model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> Any:
        """Stands in for the trainer's `training_step`, and reports the loss that it returns."""
        examples = batch_size(self._loader, self._index) or find_batch_size(inputs) or 1
        loss = step(model, inputs, num_items_in_batch)
        self._index += 1
        if num_items_in_batch is not None and self._loop:  # these add up to the step's mean
            self._shares.append((loss, examples))
        elif self._loop:  # it comes divided
            self._loop.report(loss * self._trainer.current_gradient_accumulation_steps, examples)
        return loss


def _calling_trainer() -> Any:
    """A callback is not given it, and only it knows each batch's loss; its logs hold means."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(owner for owner in owners if isinstance(owner, Trainer))


def _callbacks(state: TrainerState) -> Any:
    """What each callback keeps in a checkpoint, by name."""
    return state.stateful_callbacks
