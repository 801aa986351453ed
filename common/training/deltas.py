"""Differences of torch tensors, by the rule on infinities in `common.tensors.deltas`."""

from collections.abc import Sequence

import torch
from torch import Tensor


def widened(tensor: Tensor) -> Tensor:
    """The tensor in float32 or wider."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def is_masked(tensor: Tensor) -> bool:
    """Whether it holds an infinity or a NaN, as an attention mask does."""
    return not widened(tensor).isfinite().all()


def zero_infinities_(move: Tensor, masked: bool) -> Tensor:
    """Sets a masked tensor's move to 0, in place, where it is not finite."""
    return move.nan_to_num_(0.0, 0.0, 0.0) if masked else move


def minus(left: Sequence[Tensor], right: Sequence[Tensor], masked: Sequence[bool]) -> list[Tensor]:
    moves = torch._foreach_sub([widened(each) for each in left], list(right))
    return [zero_infinities_(*pair) for pair in zip(moves, masked, strict=True)]
