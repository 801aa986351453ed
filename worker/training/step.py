"""One step of a task's optimiser. In order: accumulate, unscale, clip, correct, step, and hook."""

import inspect
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fedstride.common.errors import SharedError, TaskError
from fedstride.common.job.schema import Local
from fedstride.common.logs import log
from fedstride.common.storage.blobs import Bytes
from fedstride.common.training.task import Counted, Task
from fedstride.worker.training.hooks import AlgorithmHooks
from fedstride.worker.training.losses import Losses

type Loss = Callable[[nn.Module, Any], Tensor]


class PlainSGD:
    """The default optimiser's own arithmetic. torch.optim's wrappers cost as much again."""

    def __init__(self, parameters: list[torch.nn.Parameter], lr: float) -> None:
        self._parameters = parameters
        self.param_groups: list[dict[str, Any]] = [{"params": parameters, "lr": lr}]

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def step(self) -> None:
        lr = self.param_groups[0]["lr"]
        with torch.set_grad_enabled(False):
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.add_(parameter.grad, alpha=-lr)


type AnyOptimizer = torch.optim.Optimizer | PlainSGD


def training_loss(task: Task, local: Local, device: torch.device) -> Loss:
    """The task's loss, under autocast if the job asks for a lower precision."""
    if local.precision == "float32":
        return task.loss
    autocast: Callable[[Loss], Loss] = torch.autocast(device.type, getattr(torch, local.precision))
    return autocast(task.loss)


class Stepper:
    """Takes one round's steps, and records their `losses`."""

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        optimizer: AnyOptimizer,
        hooks: AlgorithmHooks,
        clip: float | None,
    ) -> None:
        self._model, self._loss, self._optimizer = model, loss, optimizer
        self._hooks, self._clip = hooks, clip
        self._wants_closure = False
        self.losses = Losses()

    def step(self, batches: Sequence[Counted]) -> None:
        """Step once, by the gradient of the mean loss over all the batches' examples."""
        evaluations = 0

        def closure() -> Tensor:
            nonlocal evaluations
            loss = self._backward(batches, record=not evaluations)
            evaluations += 1
            self._adjust_gradients()
            return loss

        if isinstance(self._optimizer, torch.optim.LBFGS):  # it alone calls for the first loss
            self._optimizer.step(closure)
        else:
            closure()
            self._step_optimizer(closure)
        self._hooks.after_step()

    def state(self) -> list[Bytes]:
        """What it carries to the site's next round."""
        return []

    def _backward(self, batches: Sequence[Counted], *, record: bool) -> Tensor:
        """Set the gradients, and return the mean loss."""
        self._optimizer.zero_grad()
        parts, total = [], sum(examples for _, examples in batches) if len(batches) > 1 else None
        for batch, examples in batches:
            loss = self._loss(self._model, batch)
            if record:
                self.losses.add(loss, examples)
            if total:
                loss = loss * (examples / total)
            self._scaled(loss).backward()
            parts.append(loss)
        return parts[0] if len(parts) == 1 else torch.stack(parts).sum()

    def _scaled(self, loss: Tensor) -> Tensor:
        return loss

    def _adjust_gradients(self) -> None:
        if self._clip:
            _clip_gradients(self._parameters(), self._clip)
        self._hooks.before_step()

    def _step_optimizer(self, closure: Callable[[], Tensor]) -> None:
        step: Callable[..., object] = self._optimizer.step
        if not self._wants_closure:
            try:
                step()
                return
            except Exception:  # no signature tells: SAM's closure has a default, and is needed
                if "closure" not in inspect.signature(step).parameters:
                    raise
                self._wants_closure = True
        step(closure=closure)

    def _parameters(self) -> list[Tensor]:
        return [each for group in self._optimizer.param_groups for each in group["params"]]


class ScalingStepper(Stepper):
    """For float16: scales the loss, and skips a step whose gradients overflow, hooks and all."""

    _has_warned = False

    def resume(self, device: torch.device, saved: Path | None) -> None:
        """Go on from the last round's scale. Finding it again would cost every round some steps."""
        if any(each.requires_grad and each.dtype == torch.float16 for each in self._parameters()):
            raise SharedError(
                'local.precision = "float16" cannot unscale the gradients of float16 parameters. '
                "Keep the trainable parameters in float32."
            )
        self._scaler = torch.amp.GradScaler(device.type)
        if saved:
            self._scaler.load_state_dict(json.loads(saved.read_bytes()))

    def step(self, batches: Sequence[Counted]) -> None:
        self._backward(batches, record=True)
        # The scaler unscales this stand-in's gradients, and calls its step only if they are finite.
        stand_in: Any = SimpleNamespace(param_groups=self._optimizer.param_groups, step=self._apply)
        self._scaler.step(stand_in)
        self._scaler.update()
        if self._scaler.get_scale() < 1:  # it would halve down to 0, and never recover
            self._scaler.update(1.0)
            if not self._has_warned:
                log.warning('gradients overflow float16 unscaled; set local.precision = "bfloat16"')
            self._has_warned = True

    def state(self) -> list[Bytes]:
        return [json.dumps(self._scaler.state_dict()).encode()]

    def _scaled(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss)

    def _apply(self) -> None:
        self._adjust_gradients()
        try:
            self._optimizer.step()
        except Exception as error:
            raise TaskError(
                f"The optimiser's step raised {type(error).__name__}. If it wants a closure, set "
                'local.precision to "bfloat16", since "float16" cannot scale the loss in one.'
            ) from error
        self._hooks.after_step()


@torch.no_grad()
def _clip_gradients(parameters: Sequence[Tensor], limit: float) -> None:
    """The arithmetic of torch's `clip_grad_norm_`, which refuses sparse gradients."""
    gradients = []
    for parameter in parameters:
        if (gradient := parameter.grad) is not None and gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            gradients.append(parameter.grad.values())
        elif gradient is not None:
            gradients.append(gradient)
    if gradients:
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        torch._foreach_mul_(gradients, (limit / (norm + 1e-6)).clamp(max=1.0))
