"""The method. After each step of the task's own optimiser, which leaves the parameters at v:

    m = beta * (v - anchor)
    w = v + m

The anchor is an earlier global, so m carries the whole federation's direction, not this site's.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fedstride.common.errors import FedstrideError
from fedstride.common.job import Algorithm


class Unstable(FedstrideError):
    """A preset beta that would make the run diverge."""


def coefficient(algorithm: Algorithm, steps: int, gap: int) -> float:
    """The beta that compounds, over `steps`, to the job's momentum for each round of the `gap`."""
    if algorithm.name == "fedavg":
        return 0.0
    if algorithm.beta is None:
        return _beta_for(algorithm.momentum, steps, gap)
    if algorithm.beta >= (limit := _beta_for(1.0, steps, gap)):
        unit = 10 ** (math.floor(math.log10(limit)) - 3)
        raise Unstable(
            f"algorithm.beta = {algorithm.beta:g} would diverge over {steps} local steps with an "
            f"anchor {gap} round(s) old. The largest stable value is "
            f"{(math.ceil(limit / unit) - 1) * unit:.4g}; or set algorithm.momentum instead."
        )
    return algorithm.beta


def _beta_for(momentum: float, steps: int, gap: int) -> float:
    """(1 + momentum / gap) ** (1 / steps) - 1, without losing digits when steps are many."""
    return math.expm1(math.log1p(momentum / gap) / steps)


class Stride:
    def __init__(
        self,
        parameters: Sequence[Tensor],
        anchors: Sequence[Tensor],
        masked: Sequence[bool],
        beta: float,
    ) -> None:
        """`masked` says which anchors hold an infinity or a NaN."""
        self._beta = beta
        self._parameters: list[Tensor] = []
        self._anchors: list[Tensor] = []
        self._delicate: list[_Delicate] = []
        for parameter, anchor, is_masked in zip(parameters, anchors, masked, strict=True):
            if is_masked or parameter.element_size() < 4:
                self._delicate.append(_Delicate(parameter, anchor, is_masked))
            else:
                self._parameters.append(parameter)
                self._anchors.append(anchor)

    def step(self) -> None:
        with torch.set_grad_enabled(False):  # no_grad, at half its cost
            if self._parameters:
                torch._foreach_lerp_(self._parameters, self._anchors, -self._beta)
            for parameter in self._delicate:
                parameter.step(self._beta)


class _Delicate:
    """The same step for a parameter that the fused one would spoil.

    In bf16 or fp16, rounding would swallow the whole momentum, so the lost part is carried in
    float32. Beside a mask's infinities, v - anchor is NaN, and there is no momentum.
    """

    def __init__(self, parameter: Tensor, anchor: Tensor, is_masked: bool) -> None:
        self._parameter, self._anchor, self._is_masked = parameter, anchor, is_masked
        wide = torch.float32 if parameter.element_size() < 4 else parameter.dtype
        self._carry = torch.zeros_like(parameter, dtype=wide)

    def step(self, beta: float) -> None:
        exact = self._carry.add_(self._parameter)
        exact.add_(self._finite(exact - self._anchor), alpha=beta)
        self._parameter.copy_(exact)
        self._finite(exact.sub_(self._parameter))

    def _finite(self, values: Tensor) -> Tensor:
        return values.nan_to_num_(0.0, 0.0, 0.0) if self._is_masked else values
