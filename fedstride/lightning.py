"""Federates a Lightning trainer: `Trainer(max_epochs=-1, callbacks=[Join(...)])`."""

import inspect
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from torch.optim.lr_scheduler import OneCycleLR

from fedstride.common.errors import FedstrideError, requiring_extra
from fedstride.joining.api import membership_of, planned_rounds
from fedstride.joining.callback_loop import CallbackLoop
from fedstride.joining.evaluation import Scorer
from fedstride.joining.rewinding import rewinder
from fedstride.joining.trainers import replaced

with requiring_extra("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
    from lightning.pytorch.utilities import CombinedLoader
    from lightning.pytorch.utilities.exceptions import SIGTERMException

    from fedstride.joining.lightning_validation import Validation, examples_in, validate


class Join(Validation):
    """Takes the keyword arguments of `fedstride.join`. By default a round is an epoch."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._options, self._has_planned = options, False
        self._own_training: ExitStack | None = None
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
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._rewind = rewinder(trainer.optimizers, schedulers)  # before a checkpoint is loaded

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._step, self._loaders = trainer.global_step, _loaders(trainer)
        self._loop = CallbackLoop(
            module,
            trainer.optimizers[-1],
            self._loaders,
            trainer.accumulate_grad_batches,
            trainer.num_training_batches,
            partial(validate, trainer) if trainer.enable_validation else None,
            self._rewind,
            **self._options,
        )
        with _raising_on_sigterm(trainer):
            self._loop.begin(self._resumed)
        first = self._loop.round
        if self._has_planned and first and not (first.rounds or first.is_own):
            raise FedstrideError(
                "This coordinator does not say how many rounds the job has. Upgrade it, or set the "
                "trainer's max_epochs to that number."
            )
        self._loop.start_training()
        self._resumed = {}
        self._update_trainer(trainer)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        assert self._loop
        self._loop.start_training()
        self._loaders = _loaders(trainer)  # they may have been reloaded

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Holds a cycle at its last rate, since a job may repeat rounds or be given more."""
        assert self._loop
        self._loop.start_training()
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
            examples = examples_in(batch, batch_idx, self._loaders)
            self._loop.report(loss * trainer.accumulate_grad_batches, examples)
        if trainer.global_step != self._step:
            self._step = trainer.global_step
            self._loop.count_step()
        if self._loop.is_due:
            with _raising_on_sigterm(trainer):
                self._loop.next_round_if_due()
        self._update_trainer(trainer)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        assert self._loop
        self._end_own_training()
        self._loop.end()
        self._loop = None

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._stop_watching()
        self._end_own_training()
        if self._loop:
            self._loop.leave()
            self._loop = None

    def _wanted_scorer(self) -> Scorer | None:
        return self._loop.scorer() if self._loop else None

    def _update_trainer(self, trainer: Trainer) -> None:
        """Tells the trainer where the job stands."""
        assert self._loop
        trainer.should_stop |= not self._loop.round
        if not self._loop.is_own:
            self._end_own_training()
        elif not self._own_training:
            self._own_training = ExitStack()
            self._own_training.enter_context(_unlimited_and_unmonitored(trainer))

    def _end_own_training(self) -> None:
        if self._own_training:
            self._own_training.close()
        self._own_training = None

    def _planned_steps(self, trainer: Trainer) -> int:
        if (steps := self._options.get("steps")) is None:
            trainer.fit_loop.setup_data()
            if trainer.num_training_batches == float("inf"):
                raise FedstrideError("The training data has no length, so give Join steps=.")
            steps = -(-trainer.num_training_batches // trainer.accumulate_grad_batches)
        where = self._options.keys() & inspect.signature(membership_of).parameters
        membership = membership_of(**{name: self._options[name] for name in where})
        rounds = planned_rounds(membership) if trainer.is_global_zero else 0
        self._has_planned = True
        return int(steps * trainer.strategy.broadcast(rounds))


def _loaders(trainer: Trainer) -> list[Any]:
    return list(CombinedLoader(trainer.train_dataloader).flattened)


@contextmanager
def _unlimited_and_unmonitored(trainer: Any) -> Iterator[None]:
    """Lifts the trainer's limits, and switches off its checkpoints and its early stopping."""
    callbacks, fit = trainer.callbacks, trainer.fit_loop
    usual = list(callbacks)
    # In place and at the same positions, since Lightning is iterating over this list.
    callbacks[:] = [Callback() if isinstance(x, Checkpoint | EarlyStopping) else x for x in usual]
    try:
        with replaced(fit, max_epochs=-1), replaced(fit.epoch_loop, max_steps=-1):
            yield
    finally:
        callbacks[:] = usual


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
