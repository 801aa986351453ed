"""Lets a task's `metrics` and its `outputs` share one forward pass of each batch."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


class _Call(NamedTuple):
    keywords: list[str]
    inputs: list[Any]
    result: Any
    tensors: list[Tensor]
    versions: list[int]
    """Of the inputs' and the result's `tensors`. A change in place raises a tensor's version."""


class SharedForward:
    """Notes a batch's first call of the model, and gives its result to a like call in `again`.

    For the first batch both calls are made. If their results differ, none is ever shared.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._forward = model, model.forward
        self._own_forward = vars(model).get("forward")
        self._noted: _Call | None = None
        self._is_again = False
        self._repeats: bool | None = None

    def __enter__(self) -> Self:
        vars(self._model)["forward"] = wraps(self._forward)(lambda *a, **k: self._call(a, k))
        return self

    def __exit__(self, *_: object) -> None:
        del vars(self._model)["forward"]
        if self._own_forward:
            vars(self._model)["forward"] = self._own_forward

    def again(self, method: Callable[[nn.Module, Any], Any], batch: Any) -> Any:
        """Call the batch's second method."""
        self._is_again = True
        result = method(self._model, batch)
        self._is_again, self._noted = False, None
        return result

    def _call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        inputs, noted = [*arguments, *keywords.values()], self._noted
        if self._is_again:
            self._noted = None
            if noted and noted.keywords == [*keywords] and _is_reusable(noted, inputs):
                if self._repeats:
                    return noted.result
                result = self._forward(*arguments, **keywords)
                self._repeats = _are_alike(_leaves([result]), _leaves([noted.result]))
                return result
        result = self._forward(*arguments, **keywords)
        if not (noted or self._is_again or self._repeats is False):
            tensors = [each for each in _leaves([*inputs, result]) if isinstance(each, Tensor)]
            if not any(map(Tensor.is_inference, tensors)):  # those have no version
                self._noted = _Call(
                    [*keywords], _leaves(inputs), result, tensors, _versions(tensors)
                )
        return result


def _is_reusable(noted: _Call, inputs: list[Any]) -> bool:
    return _versions(noted.tensors) == noted.versions and _are_alike(_leaves(inputs), noted.inputs)


def _versions(tensors: list[Tensor]) -> list[int]:
    return [each._version for each in tensors]


def _leaves(values: list[Any]) -> list[Any]:
    return values if all(map(torch.is_tensor, values)) else tree_leaves(values)


def _are_alike(ours: list[Any], theirs: list[Any]) -> bool:
    return len(ours) == len(theirs) and all(map(_is_alike, ours, theirs, strict=True))


def _is_alike(one: Any, other: Any) -> bool:
    if one is other or not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return one is other
    is_dense = one.layout == other.layout == torch.strided
    return is_dense and (one.dtype, one.device) == (other.dtype, other.device) and one.equal(other)
