"""Which layers can be preconditioned, and how each is seen as a matrix that multiplies rows."""

import math
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from fedstride.common.training.weights import widened

ROWS = 128  # sampled from a batch
PRUNED = 0.01  # a weight with a larger share of exact zeros is taken to be masked
_CONVOLUTIONS = nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward
_gradient = attrgetter("grad")
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True, eq=False)
class Layer:
    module: Any
    weight: Tensor
    bias: Tensor | None
    """None unless it is trained too. It is then the weight of one more input, which is always 1."""

    @cached_property
    def is_transposed(self) -> bool:
        return _is_transposed(self.module)

    @cached_property
    def width(self) -> int:
        """How many numbers a row of its input has."""
        own = len(self.weight) if self.is_transposed else math.prod(self.weight.shape[1:])
        return own + (self.bias is not None)

    @cached_property
    def parameters(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def moves_freely(self, stepped: Container[int]) -> bool:
        """Whether its columns may be mixed: all are `stepped`, and none seems to be masked."""
        if any(id(each) not in stepped or each._backward_hooks for each in self.parameters):
            return False
        return bool(self.weight.count_nonzero() >= (1 - PRUNED) * self.weight.numel())

    def has_dense_gradients(self) -> bool:
        is_whole = self.bias is None or self.bias.grad is not None
        return is_whole and self.weight.grad is not None and not self.weight.grad.is_sparse

    def matrices(self, like: Callable[[Tensor], Any]) -> tuple[Tensor, Tensor | None]:
        """What `like` gives for the weight, with a row for each output, and for the bias."""
        weight = like(self.weight)
        matrix = weight.T if self.is_transposed else weight.flatten(1)
        return widened(matrix), None if self.bias is None else widened(like(self.bias))

    def gradients(self) -> tuple[Tensor, Tensor | None]:
        """They may be views or copies."""
        return self.matrices(_gradient)

    def set_gradients(self, matrix: Tensor, bias: Tensor | None) -> None:
        weight: Any = self.weight.grad
        if matrix.data_ptr() != weight.data_ptr():  # it is in half precision, or channels-last
            weight.copy_(matrix.T if self.is_transposed else matrix.reshape(weight.shape))
        if self.bias is not None and bias is not self.bias.grad:
            cast(Tensor, self.bias.grad).copy_(cast(Tensor, bias))

    def rows(self, inputs: Tensor) -> Tensor:
        """A sample of what the layer multiplies: its input's vectors, or else its patches."""
        axes = self.weight.dim() - 2
        grid = _patches(self.module, inputs) if axes else torch.atleast_2d(inputs)
        rows = grid[_spread(grid.shape[: grid.dim() - axes - 1])].flatten(1)
        return rows if self.bias is None else nn.functional.pad(rows, (0, 1), value=1)


def find_layers(model: nn.Module, trainable: Sequence[Tensor]) -> list[Layer]:
    """List the layers in the order of `trainable`, which is the same at every site."""
    if any(hasattr(each, "grad_sample") for each in trainable):
        return []  # Opacus trains it, and its noise would not cover a sketch
    modules = list(model.modules())
    owned = {module: dict(module.named_parameters(recurse=False)) for module in modules}
    owners = Counter(id(each) for parameters in owned.values() for each in parameters.values())
    places = {id(each): place for place, each in enumerate(trainable) if owners[id(each)] == 1}
    bypassed = {each.out_proj for each in modules if isinstance(each, nn.MultiheadAttention)}
    layers = []
    for module in filter(_is_plain, modules):
        weight, bias = map(owned[module].get, ("weight", "bias"))
        if weight is None or id(weight) not in places or module in bypassed:
            continue
        if weight.is_floating_point():
            layers.append(Layer(module, weight, bias if id(bias) in places else None))
    return sorted(layers, key=lambda layer: places[id(layer.weight)])


def _is_plain(module: nn.Module) -> bool:
    """Whether it multiplies its input by its weight. A subclass's own `forward` may do anything."""
    forward = getattr(type(module), "forward", None)  # TorchScript's classes have none
    if forward in _CONVOLUTIONS:
        return bool(module.groups == 1)
    return forward is nn.Linear.forward or _is_transposed(module)


def _is_transposed(module: nn.Module) -> bool:
    """Whether it is GPT-2's kind of linear layer. By name, since transformers is an extra."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def _patches(convolution: Any, inputs: Tensor) -> Tensor:
    """A view of the padded input, by example, position, channel and place in the kernel."""
    kernel = convolution.weight.shape[2:]
    axes, mode = len(kernel), convolution.padding_mode.replace("zeros", "constant")

    def per_axis(setting: Any) -> list[int]:  # a model's code may have changed any of them
        return list(np.broadcast_to(setting, axes).tolist())

    padding = convolution._reversed_padding_repeated_twice
    if mode == "constant" and not isinstance(convolution.padding, str):
        padding = [each for each in reversed(per_axis(convolution.padding)) for _ in range(2)]
    grid = nn.functional.pad(inputs if inputs.dim() == axes + 2 else inputs[None], padding, mode)
    shapes = zip(kernel, per_axis(convolution.stride), per_axis(convolution.dilation), strict=True)
    for axis, (size, stride, dilation) in enumerate(shapes, 2):
        grid = grid.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return grid.movedim(1, axes + 1)


@lru_cache(256)
def _spread(shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    """Index up to ROWS places. Steps of the golden ratio fall in with no period of the shape."""
    count = math.prod(shape)
    places = np.arange(min(count, ROWS))
    if count > ROWS:
        places = (places * _GOLDEN_RATIO % 1 * count).astype(int)
    return tuple(map(torch.from_numpy, np.unravel_index(places, shape)))
