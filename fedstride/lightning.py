"""Federates a Lightning trainer: `Trainer(max_epochs=-1, callbacks=[Join(...)])`."""

from collections.abc import Mapping
from typing import Any

from fedstride.common.errors import requiring_extra
from fedstride.joining.turns import Turns

with requiring_extra("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer


class Join(Callback):
    """Takes the keyword arguments of `fedstride.join`. By default a round is an epoch."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._turns: Turns | None = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._step = trainer.global_step
        self._turns = Turns(
            module,
            trainer.optimizers[-1],
            trainer.train_dataloader,
            trainer.accumulate_grad_batches,
            trainer.num_training_batches,
            self._options,
        )
        trainer.should_stop |= not self._turns.round

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        """Before the epoch's validation and checkpoint, so that those are of the new global."""
        assert self._turns
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None:
            self._turns.report(loss * trainer.accumulate_grad_batches)  # it comes divided
        if trainer.global_step != self._step:
            self._step = trainer.global_step
            self._turns.count_step()
            self._turns.turn_if_due()
        trainer.should_stop |= not self._turns.round

    def on_train_end(self, *_: Any, **__: Any) -> None:
        assert self._turns
        self._turns.end()
        self._turns = None

    def on_exception(self, *_: Any, **__: Any) -> None:
        if self._turns:
            self._turns.leave()
