"""Feeds the layers' inputs to their sketches, during a few of a round's steps."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeGuard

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
        if "torch._dynamo" in sys.modules:
            self._hooked.enter_context(torch.compiler.set_stance("force_eager"))
        for layer, sketch in self._sketches.items():
            hook = layer.module.register_forward_hook(_Hook(layer, sketch), with_kwargs=True)
            self._hooked.enter_context(hook)

    def close(self) -> None:
        self._hooked.close()


class _Hook:
    def __init__(self, layer: Layer, sketch: LayerSketch) -> None:
        self._layer, self._sketch = layer, sketch

    def __call__(
        self, module: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any], output: Any
    ) -> None:
        if torch.compiler.is_compiling() or not getattr(output, "requires_grad", False):
            return
        if not _is_ordinary(inputs := next(iter((*arguments, *named.values())), None)):
            return
        # A `forward` that was replaced may take other inputs. The layer then goes unsketched.
        with suppress(RuntimeError, IndexError), torch.autocast(inputs.device.type, enabled=False):
            part = self._sketch.product(self._layer.rows(inputs.detach()))
            # Only what is trained on counts, and not a validation pass that has gradients enabled.
            # A view would lose its hook to an in-place activation.
            whole = output._base if output._is_view() else output
            whole.register_hook(lambda _: self._sketch.add(*part))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model gets a hook that does nothing."""
        return partial, (_ignore,)


def _ignore(*_: object) -> None:
    pass


def _is_ordinary(inputs: object) -> TypeGuard[Tensor]:
    """Whether it is a dense tensor with numbers of its own, unlike one inside `vmap`."""
    if not isinstance(inputs, Tensor):
        return False
    is_dense = inputs.layout == torch.strided and not inputs.is_nested
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(inputs)
    return is_dense and not is_wrapped and inputs.numel() > 0
