"""Federates a Lightning trainer: `Trainer(max_epochs=-1, callbacks=[Join(...)])`."""

import inspect
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from torch.optim.lr_scheduler import OneCycleLR

from fedstride.common.errors import FedstrideError, requiring_extra
from fedstride.joining.api import membership_of, planned_rounds
from fedstride.joining.callback_loop import CallbackLoop, batch_size

with requiring_extra("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.utilities import CombinedLoader
    from lightning.pytorch.utilities.data import extract_batch_size
    from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException


class Join(Callback):
    """Takes the keyword arguments of `fedstride.join`. By default a round is an epoch."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._loop: CallbackLoop | None = None
        self._resumed: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return self._loop.progress if self._loop else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed = state_dict

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        """While the optimisers are made, a trainer with no limit is as long as the job."""
        self._class = type(trainer)
        if stage == "fit" and trainer.max_epochs == trainer.max_steps == -1:
            # A property, so that only a script that reads it waits for the coordinator here.
            estimate = {"estimated_stepping_batches": property(cache(self._planned_steps))}
            trainer.__class__ = type(self._class.__name__, (self._class,), estimate)

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.__class__ = self._class

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._step, self._loaders = trainer.global_step, _loaders(trainer)
        self._loop = CallbackLoop(
            module,
            trainer.optimizers[-1],
            self._loaders,
            trainer.accumulate_grad_batches,
            trainer.num_training_batches,
            **self._options,
        )
        with _raising_on_sigterm(trainer):
            self._loop.begin(self._resumed)
        self._resumed = {}
        trainer.should_stop |= not self._loop.round

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._loaders = _loaders(trainer)  # they may have been reloaded

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Holds a cycle at its last rate, since a job may repeat rounds or be given more."""
        for config in trainer.lr_scheduler_configs:
            if isinstance(cycle := config.scheduler, OneCycleLR):
                cycle.last_epoch = min(cycle.last_epoch, cycle.total_steps - 2)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Before the epoch's validation and checkpoint, so that those are of the new global."""
        assert self._loop
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None:  # it comes divided
            examples = self._examples(batch, batch_idx)
            self._loop.report(loss * trainer.accumulate_grad_batches, examples)
        if trainer.global_step != self._step:
            self._step = trainer.global_step
            self._loop.count_step()
        if self._loop.is_due:
            with _raising_on_sigterm(trainer):
                self._loop.next_round_if_due()
        trainer.should_stop |= not self._loop.round

    def on_train_end(self, *_: Any, **__: Any) -> None:
        assert self._loop
        self._loop.end()
        self._loop = None

    def on_exception(self, *_: Any, **__: Any) -> None:
        if self._loop:
            self._loop.leave()

    def _planned_steps(self, trainer: Trainer) -> int:
        if (steps := self._options.get("steps")) is None:
            trainer.fit_loop.setup_data()
            if trainer.num_training_batches == float("inf"):
                raise FedstrideError("The training data has no length, so give Join steps=.")
            steps = -(-trainer.num_training_batches // trainer.accumulate_grad_batches)
        where = self._options.keys() & inspect.signature(membership_of).parameters
        membership = membership_of(**{name: self._options[name] for name in where})
        rounds = planned_rounds(membership) if trainer.is_global_zero else 0
        return int(steps * trainer.strategy.broadcast(rounds))

    def _examples(self, batch: Any, index: int) -> int:
        if all(sizes := [batch_size(loader, index) for loader in self._loaders]):
            return sum(filter(None, sizes))
        with suppress(MisconfigurationException):  # it holds no tensor
            return int(extract_batch_size(batch))
        return 1


def _loaders(trainer: Trainer) -> list[Any]:
    return list(CombinedLoader(trainer.train_dataloader).flattened)


@contextmanager
def _raising_on_sigterm(trainer: Trainer) -> Iterator[None]:
    """Lightning only notes the signal, and looks after each batch. While we wait, none comes."""

    def stop(*given: Any) -> None:
        # Among ranks, Lightning's handler would wait for the others, who are waiting for us.
        if callable(previous) and trainer.world_size == 1:
            previous(*given)
        raise SIGTERMException

    if threading.current_thread() is not threading.main_thread():  # nor has Lightning a handler
        yield
        return
    previous = signal.getsignal(signal.SIGTERM)
    try:
        signal.signal(signal.SIGTERM, stop)
        if trainer.received_sigterm:
            raise SIGTERMException
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
