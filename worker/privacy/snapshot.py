"""A copy of a model's and a task's state, with which to undo what a forward pass wrote there."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


class Snapshot:
    """Copies parameters, buffers, attributes, and the lists, dicts and sets among those."""

    def __init__(self, model: nn.Module, task: object) -> None:
        self._model = model
        attributes = [vars(owner) for owner in (task, *model.modules())]
        holders: list[Any] = [*attributes]
        holders += [each for own in attributes for each in own.values() if _is_holder(each)]
        self._holders = [(holder, copy.copy(holder)) for holder in holders]
        # A task's own tensors are left out: they are often its whole dataset.
        tensors = [*model.parameters(), *model.buffers()]
        tensors += [each for own in attributes[1:] for each in own.values() if _is_plain(each)]
        self._tensors = [
            (each, each.data, each.detach().clone(), each.requires_grad) for each in tensors
        ]
        copies = {id(tensor): value for tensor, _, value, _ in self._tensors}
        saved = model.state_dict(keep_vars=True)
        self._buffers = {n: copies[id(each)] for n, each in model.named_buffers() if n in saved}

    def changed_buffer(self) -> str:
        """The name of the state dict's first buffer that has changed, if any has."""
        now = self._model.get_buffer
        return next((n for n, value in self._buffers.items() if not _is_same(now(n), value)), "")

    def has_moved(self) -> bool:
        """Whether a tensor was given other memory, as by an assignment to its `.data`."""
        return any(
            tensor.layout == torch.strided and tensor.data_ptr() != memory.data_ptr()
            for tensor, memory, *_ in self._tensors
        )

    def restore(self) -> None:
        for holder, content in self._holders:
            if holder or content:
                holder.clear()
                (holder.extend if isinstance(holder, list) else holder.update)(content)
        # Every one, since a write through `.data` or by a native kernel leaves no sign.
        for tensor, memory, value, requires_grad in self._tensors:
            tensor.data = memory.copy_(value)
            tensor.requires_grad = requires_grad


def _is_holder(value: object) -> bool:
    return isinstance(value, (list, dict, set))


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_leaf


def _is_same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one.to(other), other, 0, 0, equal_nan=True)
