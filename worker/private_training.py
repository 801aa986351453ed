"""DP-SGD (Abadi et al. 2016). The algorithm's hooks see only noised gradients, and cost nothing."""

import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, IterableDataset

from fedstride.common import chance
from fedstride.common.accounting import calibrate
from fedstride.common.errors import SharedError, users_code
from fedstride.common.privacy_settings import Guarantee
from fedstride.common.randomness import seed_everything
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.discretion import changed_buffer
from fedstride.worker.example_gradients import ExampleGradients
from fedstride.worker.steering import Steering, slow_down
from fedstride.worker.training import Trainer


class PrivateTrainer(Trainer):
    _changed_buffer = ""

    def protect(self, guarantee: Guarantee, rounds: int) -> None:
        """Spread the budget over so many rounds."""
        self._guarantee, self._batch_size = guarantee, self._recipe.local.batch_size
        self._dataset, self._collate = self._data, None
        self._test = None  # no score may leave, and scoring could leave its traces in the model
        if isinstance(loader := self._data, DataLoader):
            self._dataset, self._collate = loader.dataset, loader.collate_fn
            self._batch_size = loader.batch_size or 0
        is_whole = self._train.examples == len(self._dataset)  # type: ignore[arg-type]
        if isinstance(self._dataset, IterableDataset) or not (is_whole and self._batch_size):
            raise SharedError(
                "privacy.per_example draws the batches itself, so train_data() must give a Dataset "
                "that can be indexed, or a DataLoader with a batch_size over the whole of one."
            )
        if self._train.examples and len(self._train):
            self._batch_size = min(self._batch_size, self._train.examples)
            rate = self._batch_size / self._train.examples
            self.cost = calibrate(guarantee, rate, rounds * self.steps), self.steps

    def work(self, *arguments: Any, **options: Any) -> pb.Update:
        update = super().work(*arguments, **options)
        if self._changed_buffer and update.examples:
            update.defect = changed_buffer(self._changed_buffer)
        return update

    def _epochs(self) -> Iterator[Iterable[Any]]:
        """Poisson batches, which may be empty. Each example is collated alone, as it is needed."""
        assert self.cost
        while True:
            rows = chance.sample(self._train.examples, self.cost[0].rate)
            dataset: Any = self._dataset
            examples = DataLoader(dataset, 1, sampler=rows, collate_fn=self._collate)
            yield examples if self._device.type == "cpu" else map(self._to_device, examples)

    def _to_device(self, example: Any) -> Any:
        return tree_map(lambda x: x.to(self._device) if hasattr(x, "to") else x, example)

    @users_code()
    def _descend(self, batches: Iterable[Any], steering: Steering) -> tuple[float, float]:
        parameters = self._weights.trainable()
        optimizer = self._task.optimizer(parameters, self._recipe.local.lr)
        slow_down(optimizer, steering.pace)
        # Whoever knew the draws of dropout or augmentation could tell which row each example had.
        seed_everything(secrets.randbits(63))
        gradients = ExampleGradients(self._task, self._model.train())
        for examples in batches:
            totals = gradients.clipped_sum(examples, self._guarantee.clip)
            for parameter, total in zip(gradients.trainable.values(), totals, strict=True):
                parameter.grad = self._noised_mean(total, parameter)
            steering.before_step()
            optimizer.step()
            steering.after_step()
            self._model.zero_grad()
        self._changed_buffer = gradients.changed_buffer
        return 0.0, 0.0

    def _noised_mean(self, total: Tensor, like: Tensor) -> Tensor:
        """In float64, and over the expected size of a batch: its true size is private."""
        assert self.cost
        noise = torch.from_numpy(chance.normal(len(total)))
        mean = (total.cpu() + self.cost[0].noise * self._guarantee.clip * noise) / self._batch_size
        if like.is_complex():
            mean = torch.view_as_complex(mean.view(-1, 2))
        return mean.view(like.shape).to(like)
