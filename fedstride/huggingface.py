"""Federates a Hugging Face trainer: `Trainer(..., callbacks=[Join(...)])`."""

import sys
import traceback
from functools import partial
from typing import Any

from torch import Tensor

from fedstride.common.errors import requiring_extra
from fedstride.joining.callback_loop import CallbackLoop
from fedstride.joining.loaders import batch_size, length
from fedstride.joining.rewinding import rewinder

with requiring_extra("huggingface"):
    from transformers import (
        Trainer,
        TrainerCallback,
        TrainerControl,
        TrainerState,
        TrainingArguments,
    )
    from transformers.trainer_pt_utils import find_batch_size

    from fedstride.joining.huggingface_evaluation import evaluate_unseen, evaluate_watched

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
        caller = _trainers_variables()
        if (trainer := caller["self"]) is not self._trainer:
            self._trainer = trainer
            trainer.training_step = partial(self._train_batch, trainer.training_step)
            trainer.evaluate = partial(self._evaluate, trainer.evaluate)
            if hasattr(trainer, "_run_epoch"):  # early versions of Transformers 5 have none
                trainer._run_epoch = partial(self._run_epochs, trainer._run_epoch)
        validate = partial(evaluate_unseen, trainer, caller.get("ignore_keys_for_eval"))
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
            None if trainer.eval_dataset is None else validate,
            rewinder([given["optimizer"]], [given["lr_scheduler"]]),
            **self._options,
        )
        self._loop.begin(_callbacks(state).get(_KEY, {}))
        self._update_trainer(args, state, control)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        assert self._loop
        self._loop.start_training()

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

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._index = 0
        self._update_trainer(args, state, control)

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
        elif self._loop.is_own:  # it may go past the limit, and must not compete with the globals
            control.should_evaluate = control.should_save = False
            control.should_training_stop &= state.global_step < state.max_steps

    def _run_epochs(self, run_epoch: Any, *, epoch: int, **given: Any) -> None:
        """Stands in for the trainer's `_run_epoch`, and adds epochs for the site's own models."""
        trainer = self._trainer
        run_epoch(epoch=epoch, **given)
        while self._loop and self._loop.is_own and not trainer.control.should_training_stop:
            epoch += 1
            trainer.callback_handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)
            run_epoch(epoch=epoch, **given)

    def _evaluate(self, evaluate: Any, *given: Any, **named: Any) -> Any:
        """Stands in for the trainer's `evaluate`, and takes a global's scores from it."""
        is_usual = not given and named.keys() == {"ignore_keys"}
        if is_usual and self._loop and (scorer := self._loop.scorer()):
            return evaluate_watched(self._trainer, partial(evaluate, **named), scorer)
        return evaluate(*given, **named)

    def _train_batch(
        self, step: Any, model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> Any:
        """Stands in for the trainer's `training_step`, and reports the loss that it returns."""
        if self._loop:
            self._loop.start_training()
        examples = batch_size(self._loader, self._index) or find_batch_size(inputs) or 1
        loss = step(model, inputs, num_items_in_batch)
        self._index += 1
        if num_items_in_batch is not None and self._loop:  # these add up to the step's mean
            self._shares.append((loss, examples))
        elif self._loop:  # it comes divided
            self._loop.report(loss * self._trainer.current_gradient_accumulation_steps, examples)
        return loss


def _trainers_variables() -> Any:
    """The locals of the trainer's method that calls back. A callback is not given the trainer."""
    scopes = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(scope for scope in scopes if isinstance(scope.get("self"), Trainer))


def _callbacks(state: TrainerState) -> Any:
    """What each callback keeps in a checkpoint, by name."""
    return state.stateful_callbacks
