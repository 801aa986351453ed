"""Feeds the layers' inputs to their sketches, during a few of a round's steps."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedstride.worker.preconditioning.layers import Layer
from fedstride.worker.preconditioning.sketch import LayerSketch

STEPS = 3


class Recorder:
    """Hooks the layers only for the steps that it records, so that the others cost nothing."""

    def __init__(self, sketches: Mapping[Layer, LayerSketch], steps: int) -> None:
        self._sketches, self._hooked = sketches, ExitStack()
        count = min(STEPS, max(1, steps // 3)) if sketches else 0
        self._recorded = {(2 * part + 1) * steps // (2 * count) for part in range(count)}
        self._step = -1
        self.next_step()

    def next_step(self) -> None:
        if self._step in self._recorded:
            self.close()
        self._step += 1
        if self._step not in self._recorded:
            return
        # Compiled code would miss the hooks, or be compiled again for each new one.
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            self._hooked.enter_context(torch.compiler.set_stance("force_eager"))
        for layer, sketch in self._sketches.items():
            self._hooked.enter_context(layer.module.register_forward_hook(_Hook(layer, sketch)))

    def close(self) -> None:
        self._hooked.close()


class _Hook:
    def __init__(self, layer: Layer, sketch: LayerSketch) -> None:
        self._layer, self._sketch = layer, sketch

    def __call__(self, module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():  # as in validation
            return
        if arguments and _is_ordinary(inputs := arguments[0]):
            with torch.autocast(inputs.device.type, enabled=False):
                self._sketch.add(self._layer.rows(inputs.detach()))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model gets a hook that does nothing."""
        return partial, (_ignore,)


def _ignore(*_: object) -> None:
    pass


def _is_ordinary(inputs: Tensor) -> bool:
    """Whether it is a dense tensor with numbers of its own, unlike one inside `vmap`."""
    is_dense = inputs.layout == torch.strided and not inputs.is_nested
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(inputs)
    return is_dense and not is_wrapped and inputs.numel() > 0
