"""Federates a Hugging Face trainer: `Trainer(..., callbacks=[Join(...)])`."""

from collections.abc import Sized
from typing import Any

from fedstride.common.errors import requiring_extra
from fedstride.joining.turns import Turns

with requiring_extra("huggingface"):
    from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class Join(TrainerCallback):
    """Takes the keyword arguments of `fedstride.join`. By default a round is an epoch."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._turns: Turns | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        loader, self._logged = given["train_dataloader"], state.global_step
        self._turns = Turns(
            given["model"],
            given["optimizer"],
            loader,
            args.gradient_accumulation_steps,
            len(loader) if isinstance(loader.dataset, Sized) else 0,
            self._options,
        )
        control.should_training_stop |= not self._turns.round

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        assert self._turns
        self._turns.count_step()
        control.should_log |= self._turns.is_due  # only a log tells a callback the loss

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        """Before the trainer evaluates and saves, so that it does so with the new global."""
        if self._turns and "loss" in given["logs"] and state.global_step > self._logged:
            self._turns.report(given["logs"]["loss"], state.global_step - self._logged)
            self._logged = state.global_step
            self._turns.turn_if_due()
            control.should_training_stop |= not self._turns.round

    def on_train_end(self, *_: Any, **__: Any) -> None:
        assert self._turns
        self._turns.end()
        self._turns = None
