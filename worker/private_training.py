"""DP-SGD through Opacus. The algorithm's hooks see only noised gradients, and so cost nothing."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from fedstride.common import chance
from fedstride.common.accounting import calibrate
from fedstride.common.batches import Batches
from fedstride.common.errors import FedstrideError, requiring_extra, users_code
from fedstride.common.privacy_settings import Guarantee
from fedstride.worker.steering import Steering
from fedstride.worker.training import Trainer

_handlers = logging.root.handlers[:]
with requiring_extra("privacy"):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

logging.root.handlers = _handlers  # Opacus adds one, through which every library would print
warnings.filterwarnings("ignore", "Full backward hook is firing")  # on every first layer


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
        parameters = [each for each in self._model.parameters() if each.requires_grad]
        own = self._task.optimizer(parameters, self._recipe.local.lr)
        private = _Optimizer(
            own,
            noise_multiplier=self.cost[0].noise,
            max_grad_norm=self._guarantee.clip,
            expected_batch_size=self._batch_size,
        )
        hooked = GradSampleModule(self._model.train(), strict=False)
        try:
            for batch, size in batches:
                private.zero_grad(set_to_none=True)
                if size:
                    self._task.loss(self._model, batch).backward()
                _complete_samples(parameters, size)
                private.pre_step()
                steering.before_step()
                own.step()
                steering.after_step()
        finally:
            hooked.to_standard_module()
        self._model.zero_grad()
        return 0.0, 0.0


class _Optimizer(DPOptimizer):  # type: ignore[misc]
    def add_noise(self) -> None:
        """Opacus would draw it from torch's generator, which the job's seed decides."""
        for parameter in self.params:
            total = parameter.summed_grad
            noise = torch.from_numpy(chance.normal(total.numel())).view(total.shape)
            noised = total.cpu() + self.noise_multiplier * self.max_grad_norm * noise
            parameter.grad = noised.to(parameter).view_as(parameter)


def _complete_samples(parameters: Iterable[Any], size: int) -> None:
    for parameter in parameters:
        if parameter.grad_sample is None:  # the batch was empty, or did not use it
            parameter.grad_sample = parameter.new_zeros(()).expand(size, *parameter.shape)
        elif not torch.is_tensor(parameter.grad_sample) or len(parameter.grad_sample) != size:
            raise FedstrideError(
                "privacy.per_example needs one forward pass for each batch, in which the first "
                "dimension of every layer's input counts the examples."
            )
