"""The method. After each step of the task's own optimiser, which leaves the parameters at v:

    m = beta * (v - anchor)
    w = v + m

The anchor is an earlier global, so m carries the whole federation's direction, not this site's.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fedstride.common.algorithm import Algorithm, LocalRound
from fedstride.common.errors import SharedError
from fedstride.common.training.weights import widened, zero_infinities_


class Unstable(SharedError):
    """A preset beta that would make the run diverge."""


class Stride(Algorithm):
    def __init__(self, momentum: float, beta: float | None = None) -> None:
        self.momentum, self._preset = momentum, beta
        self.anchored = bool(momentum if beta is None else beta)
        self._beta = 0.0
        self._all_anchors: Sequence[Tensor] = []
        self._frozen: frozenset[int] | None = None
        self._wide: dict[int, _WideParameter] = {}

    def begin(self, local: LocalRound) -> None:
        if local.anchor:
            self.set_anchors(local.anchor, self.coefficient(local.steps, local.gap))

    def after_step(self, local: LocalRound) -> None:
        if local.frozen is not self._frozen:
            self._leave_out_frozen(local)
        beta = self._beta
        if local.step_share is not None:  # however many steps fit, they compound to the same
            beta = math.expm1(math.log1p(beta) * local.steps * local.step_share)
        if self._parameters:
            torch._foreach_lerp_(self._parameters, self._anchors, -beta)
        for parameter in self._wide.values():
            parameter.step(beta)

    def coefficient(self, steps: int, gap: int) -> float:
        """The beta that compounds, over `steps`, to the momentum for each round of the `gap`."""
        if self._preset is None:
            return beta_for(self.momentum / gap, steps)
        if self._preset >= (limit := beta_for(1 / gap, steps)):
            unit = 10 ** (math.floor(math.log10(limit)) - 3)
            raise Unstable(
                f"algorithm.beta = {self._preset:g} would diverge over {steps} local steps with an "
                f"anchor {gap} round(s) old. The largest stable value is "
                f"{(math.ceil(limit / unit) - 1) * unit:.4g}; or set algorithm.momentum instead."
            )
        return self._preset

    def set_anchors(self, anchors: Sequence[Tensor], beta: float) -> None:
        self._beta, self._all_anchors, self._frozen = beta, anchors, None

    def _leave_out_frozen(self, local: LocalRound) -> None:
        """Lists the parameters that get momentum, with their anchors."""
        self._frozen, earlier, self._wide = local.frozen, self._wide, {}
        self._parameters: list[Tensor] = []
        self._anchors: list[Tensor] = []
        for index, anchor in enumerate(self._all_anchors):
            parameter, masked = local.parameters[index], local.masked[index]
            if index in local.frozen:
                continue
            if masked or parameter.element_size() < 4:
                self._wide[index] = earlier.get(index) or _WideParameter(parameter, anchor, masked)
            else:
                self._parameters.append(parameter)
                self._anchors.append(anchor)


def beta_for(momentum: float, steps: int) -> float:
    """(1 + momentum) ** (1 / steps) - 1, without losing digits when steps are many."""
    return math.expm1(math.log1p(momentum) / steps)


class _WideParameter:
    """The same step for a parameter that the fused one would spoil.

    In bf16 or fp16, rounding would swallow the whole momentum, so the lost part is carried in
    float32. Beside a mask's infinities, v - anchor is NaN, and there is no momentum.
    """

    def __init__(self, parameter: Tensor, anchor: Tensor, is_masked: bool) -> None:
        self._parameter, self._anchor, self._is_masked = parameter, anchor, is_masked
        self._carry = torch.zeros_like(widened(parameter))

    def step(self, beta: float) -> None:
        exact = self._carry.add_(self._parameter)
        exact.add_(zero_infinities_(exact - self._anchor, self._is_masked), alpha=beta)
        self._parameter.copy_(exact)
        zero_infinities_(exact.sub_(self._parameter), self._is_masked)
