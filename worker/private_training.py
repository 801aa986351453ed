"""DP-SGD through Opacus. The algorithm's hooks see only noised gradients, and so cost nothing."""

import logging
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from fedstride.common import chance
from fedstride.common.accounting import calibrate
from fedstride.common.batches import Batches
from fedstride.common.errors import FedstrideError, requiring_extra, users_code
from fedstride.common.privacy_settings import Guarantee
from fedstride.common.randomness import seed_everything
from fedstride.worker.example_gradients import ExampleGradients
from fedstride.worker.steering import Steering, slow_down
from fedstride.worker.training import Trainer

_handlers = logging.root.handlers[:]
with requiring_extra("privacy"):
    from opacus.optimizers import DPOptimizer

logging.root.handlers = _handlers  # Opacus adds one, through which every library would print


class PrivateTrainer(Trainer):
    def protect(self, guarantee: Guarantee, rounds: int) -> None:
        """Spread the budget over so many rounds."""
        self._guarantee, self._batch_size = guarantee, self._recipe.local.batch_size
        self._dataset, self._collate = self._data, None
        if isinstance(loader := self._data, DataLoader):
            self._dataset, self._collate = loader.dataset, loader.collate_fn
            self._batch_size = loader.batch_size or 0
        is_whole = self._train.examples == len(self._dataset)  # type: ignore[arg-type]
        if isinstance(self._dataset, IterableDataset) or not (is_whole and self._batch_size):
            raise FedstrideError(
                "privacy.per_example draws the batches itself, so train_data() must give a Dataset "
                "that can be indexed, or a DataLoader with a batch_size over the whole of one."
            )
        if self._train.examples and len(self._train):
            self._batch_size = min(self._batch_size, self._train.examples)
            rate = self._batch_size / self._train.examples
            self.cost = calibrate(guarantee, rate, rounds * self.steps), self.steps

    def _epochs(self) -> Iterator[tuple[Any, int]]:
        """Poisson batches, each with its size, which may be 0."""
        assert self.cost
        while True:
            if not (rows := chance.sample(self._train.examples, self.cost[0].rate)):
                yield None, 0
                continue
            chosen: Any = Subset(self._dataset, rows)  # type: ignore[arg-type]
            if self._collate:
                chosen = DataLoader(chosen, len(rows), collate_fn=self._collate)
            yield next(iter(Batches(chosen, len(rows), self._device))), len(rows)

    @users_code()
    def _descend(self, batches: Iterable[Any], steering: Steering) -> tuple[float, float]:
        assert self.cost
        parameters: list[Any] = [each for each in self._model.parameters() if each.requires_grad]
        own = self._task.optimizer(parameters, self._recipe.local.lr)
        slow_down(own, steering.pace)
        private = _Optimizer(
            own,
            noise_multiplier=self.cost[0].noise,
            max_grad_norm=self._guarantee.clip,
            expected_batch_size=self._batch_size,
        )
        # Whoever knew the draws of dropout or augmentation could tell which row each example had.
        seed_everything(secrets.randbits(63))
        gradients = ExampleGradients(self._task, self._model.train())
        for batch, size in batches:
            for parameter, rows in zip(parameters, gradients.of(batch, size), strict=True):
                parameter.grad_sample = rows
            private.pre_step()
            steering.before_step()
            own.step()
            steering.after_step()
            private.zero_grad(set_to_none=True)
        return 0.0, 0.0


class _Optimizer(DPOptimizer):  # type: ignore[misc]
    def add_noise(self) -> None:
        """Opacus would draw it from torch's generator, which the job's seed decides."""
        for parameter in self.params:
            total = parameter.summed_grad
            noise = torch.from_numpy(chance.normal(total.numel())).view(total.shape)
            noised = total.cpu() + self.noise_multiplier * self.max_grad_norm * noise
            parameter.grad = noised.to(parameter).view_as(parameter)
