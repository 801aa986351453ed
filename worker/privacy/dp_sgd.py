"""DP-SGD: noises the sum of clipped gradients, each from the task's loss on one example alone.

So no example can sway another's, as it would through a loss that divides by the batch's count of
labels, or a layer that normalises over the batch. Hooks on the layers could not promise that.
"""

import itertools
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map
from torch.utils.data import DataLoader, IterableDataset

from fedstride.common.errors import SharedError
from fedstride.common.job.schema import Guarantee
from fedstride.common.logs import log
from fedstride.common.privacy import secure_random
from fedstride.common.privacy.accounting import calibrate
from fedstride.common.training.loading import seed_everything
from fedstride.common.training.task import Task
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.privacy.policy import changed_buffer
from fedstride.worker.privacy.snapshot import Snapshot
from fedstride.worker.training.hooks import AlgorithmHooks, Inputs
from fedstride.worker.training.losses import Losses
from fedstride.worker.training.step import AnyOptimizer, Loss, training_loss
from fedstride.worker.training.trainer import Trainer


class PrivateTrainer(Trainer):
    _changed_buffer = ""

    def spread_budget(self, guarantee: Guarantee) -> None:
        """Choose the noise that makes the budget last for the job's rounds."""
        self._guarantee, self._batch_size = guarantee, self._recipe.local.batch_size
        self._dataset, self._collate, self.cursor = self._data, None, None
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
            steps = self._rounds * self.steps
            self.cost = calibrate(guarantee, rate, steps), self.steps
            self._warn_if_noise_dominates(self.cost[0].noise, steps * self._site.count)

    def _warn_if_noise_dominates(self, noise: float, steps: int) -> None:
        """Over all sites' `steps`, noise adds up by its squares, and gradients at best in full."""
        parameters = self._weights.manifest.moving.parameters
        if (ratio := noise * (parameters / steps) ** 0.5 / self._batch_size) > 1:
            log.warning(
                "%s: the noise of privacy.per_example will swamp the model, at %.2g times all that "
                "the clipped gradients can add up to. It takes more examples, a smaller model or "
                "a higher epsilon.",
                *(self._site.name, ratio),
            )

    def work(self, *arguments: Any, **options: Any) -> pb.Update:
        update = super().work(*arguments, **options)
        if self._changed_buffer and update.examples:
            update.defect = changed_buffer(self._changed_buffer)
        return update

    def _epochs(self) -> Iterator[Iterable[Any]]:
        """Poisson batches, which may be empty. Each example is collated alone, as it is needed."""
        assert self.cost
        while True:
            rows = secure_random.sample(self._train.examples, self.cost[0].rate)
            dataset: Any = self._dataset
            examples = DataLoader(dataset, 1, sampler=rows, collate_fn=self._collate)
            yield examples if self._device.type == "cpu" else map(self._to_device, examples)

    def _to_device(self, example: Any) -> Any:
        return tree_map(lambda x: x.to(self._device) if hasattr(x, "to") else x, example)

    def _take_steps(
        self, optimizer: AnyOptimizer, data: Iterable[Any], inputs: Inputs, hooks: AlgorithmHooks
    ) -> Losses:
        """The optimiser sees only noised gradients, so keeping its state costs no privacy."""
        # Whoever knew the draws of dropout or augmentation could tell which row each example had.
        seed_everything(secrets.randbits(63))
        loss = training_loss(self._task, self._recipe.local, self._device)
        gradients = ExampleGradients(self._task, self._model, loss)
        for examples in data:
            totals = gradients.clipped_sum(examples, self._guarantee.clip)
            for parameter, total in zip(gradients.trainable.values(), totals, strict=True):
                parameter.grad = self._noised_mean(total, parameter)
            hooks.before_step()
            optimizer.step()
            hooks.after_step()
            self._model.zero_grad()
        self._changed_buffer = gradients.changed_buffer
        return Losses()

    def _noised_mean(self, total: Tensor, like: Tensor) -> Tensor:
        """Add noise in float64, and divide by a batch's expected size: its true size is private."""
        assert self.cost
        noise = torch.from_numpy(secure_random.normal(len(total)))
        mean = (total.cpu() + self.cost[0].noise * self._guarantee.clip * noise) / self._batch_size
        if like.is_complex():
            mean = torch.view_as_complex(mean.view(-1, 2))
        return mean.view(like.shape).to(like)


MICRO_BATCH_BYTES = 32 << 20  # of examples, their layers' outputs and their gradients


class ExampleGradients(nn.Module):
    def __init__(self, task: Task, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self._loss = loss
        self._task, self.model, self._can_vectorise = task, model, True
        self.trainable = {n: each for n, each in self.named_parameters() if each.requires_grad}
        self.changed_buffer = ""
        """The first buffer of the state dict that a forward pass wrote to."""
        self._bytes: dict[object, int] = {}
        """What one example of each form takes."""

    def forward(self, batch: Any) -> Tensor:
        return self._loss(self.model, batch).sum()

    def clipped_sum(self, examples: Iterable[Any], clip: float) -> list[Tensor]:
        """Sum the clipped gradients, flat, in float32 or wider. An example is a batch of one."""
        totals = [torch.zeros_like(_wide_rows(each[None])[0]) for each in self.trainable.values()]
        snapshot = Snapshot(self.model, self._task)
        for gradients in self._micro_batches(examples, snapshot):
            self.changed_buffer = self.changed_buffer or snapshot.changed_buffer()
            snapshot.restore()
            rows = list(map(_wide_rows, gradients))
            lengths = torch.stack([each.square().sum(1) for each in rows]).sum(0).sqrt()
            if not (is_finite := lengths.isfinite()).all():  # a NaN would outlast the noise
                rows, lengths = [each[is_finite] for each in rows], lengths[is_finite]
            scales = clip / lengths.clamp(min=clip)
            for total, each in zip(totals, rows, strict=True):
                total += (scales.to(each)[:, None] * each).sum(0)  # matmul may use TF32 or bf16
        return totals

    def _micro_batches(self, examples: Iterable[Any], snapshot: Snapshot) -> Iterator[list[Tensor]]:
        """Yield each micro-batch's gradients by parameter, with a row for each example."""
        for form, alike in itertools.groupby(examples, _form):
            if form and form not in self._bytes:
                first = self._measure(form, next(alike))
                self._can_vectorise &= not snapshot.has_moved()  # under vmap, that crashes torch
                yield first
            room = max(1, MICRO_BATCH_BYTES // self._bytes[form]) if form else 1
            while some := list(itertools.islice(alike, room)):
                if len(some) > 1 and self._can_vectorise:
                    try:
                        yield self._together(some)
                        continue
                    except RuntimeError:  # an LSTM, or a branch on the data; a true fault recurs
                        self._can_vectorise = False
                        snapshot.restore()
                yield from map(self._alone, some)

    def _measure(self, form: object, example: Any) -> list[Tensor]:
        """Like `_alone`, and notes the bytes that it took."""
        sizes: list[int] = []
        with register_module_forward_hook(lambda *call: sizes.append(_size(call[2]))):
            gradients = self._alone(example)
        self._bytes[form] = sum(sizes) + _size([example, gradients])
        return gradients

    def _together(self, examples: list[Any]) -> list[Tensor]:
        def loss(values: dict[str, Tensor], example: Any) -> Any:
            return functional_call(self, values, (example,))

        values = {name: each.detach() for name, each in self.trainable.items()}
        stacked = tree_map(lambda *parts: torch.stack(parts), *examples)
        return [*vmap(grad(loss), (None, 0), randomness="different")(values, stacked).values()]

    def _alone(self, example: Any) -> list[Tensor]:
        loss = self(example)
        trainable = [each.requires_grad_() for each in self.trainable.values()]  # if it froze one
        found = torch.autograd.grad(loss, trainable, materialize_grads=True)
        return [each.to_dense()[None] for each in found]


def _form(example: Any) -> object:
    """A key shared by examples that can be stacked; None if one holds more than tensors."""
    parts, structure = tree_flatten(example)
    if not all(map(torch.is_tensor, parts)):
        return None
    return str(structure), *((part.shape, part.dtype) for part in parts)


def _size(tree: Any) -> int:
    return sum(4 * each.numel() for each in tree_leaves(tree) if torch.is_tensor(each))


def _wide_rows(rows: Tensor) -> Tensor:
    """A row for each example, in float32 or wider. A complex number counts as two."""
    real = torch.view_as_real(rows.resolve_conj()) if rows.is_complex() else rows
    return real.detach().reshape(len(rows), -1).to(torch.promote_types(real.dtype, torch.float32))
