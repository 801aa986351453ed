"""Attaches the job's algorithm to the steps of a script's own optimiser."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fedstride.worker.training.hooks import AlgorithmHooks, Changes, undo


class StepHooks:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = innermost(optimizer)
        self.taken = 0
        """Steps since `begin`."""
        self._changes: Changes = []
        self._is_stepping = False  # a subclass that calls super().step() fires each hook twice

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Hook the optimiser once for all rounds, so that a compiled step is not recompiled."""
        with (
            self.optimizer.register_step_pre_hook(_uncompiled(self._before)),
            self.optimizer.register_step_post_hook(_uncompiled(self._after)),
        ):
            yield

    def begin(self, hooks: AlgorithmHooks, steps: int) -> None:
        self._hooks, self._declared = hooks, steps
        self.taken, self._is_stepping = 0, False

    def _before(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        # A GradScaler leaves it to a fused optimiser to skip a step.
        if self._is_stepping or getattr(optimizer, "found_inf", None):
            return None
        self._is_stepping = True
        # For this step alone, so that a scheduler goes on from the script's own rates.
        self._changes = self._hooks.adjust(optimizer)
        if not self._hooks.corrects:
            return None
        if closure := kwargs.get("closure"):
            return args, kwargs | {"closure": self._correcting(closure)}
        if len(args) > 1 and callable(args[1]):  # the first is the optimiser itself
            return (args[0], self._correcting(args[1]), *args[2:]), kwargs
        _unscale(optimizer)
        self._hooks.before_step()
        return None

    def _correcting(self, closure: Callable[..., object]) -> Callable[..., object]:
        """Corrects each new set of gradients once. A line search may ask for the loss alone."""
        corrected: list[tuple[Tensor, int]] = []

        def evaluate(*args: object, **kwargs: object) -> object:
            loss = closure(*args, **kwargs)
            now = _gradients(self.optimizer)
            if [(id(g), g._version) for g in now] != [(id(g), seen) for g, seen in corrected]:
                self._hooks.before_step()
                corrected[:] = [(each, each._version) for each in now]
            return loss

        return evaluate

    def _after(self, *_: object) -> None:
        if not self._is_stepping:
            return
        self._is_stepping = False
        undo(self._changes)
        self.taken += 1
        # Beta is made to compound over the declared steps, and over more it would diverge.
        if self.taken <= self._declared:
            self._hooks.after_step()


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimiser that takes the steps, inside Lightning's, Accelerate's, Opacus's or SAM's."""
    for name in ("optimizer", "original_optimizer", "base_optimizer"):
        if isinstance(inner := getattr(optimizer, name, None), Optimizer):
            return innermost(inner)
    return optimizer


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return [each.grad for each in parameters if each.grad is not None]


def _uncompiled(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Hide a hook from torch.compile, but only while it compiles: hiding triples the cost."""
    hidden = torch.compiler.disable(hook)
    return lambda *given: hidden(*given) if torch.compiler.is_compiling() else hook(*given)


@torch.no_grad()
def _unscale(optimizer: Optimizer) -> None:
    """Unscale the gradients. A GradScaler leaves that to a fused optimiser, which is too late."""
    if (scale := getattr(optimizer, "grad_scale", None)) is None:
        return
    for gradient in _gradients(optimizer):
        gradient.div_(scale.to(gradient.device))
    vars(optimizer)["grad_scale"] = None
