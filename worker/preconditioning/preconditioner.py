"""Shrinks a layer's gradient along its inputs' strongest directions, and lengthens the rest.

Those directions bound the learning rate, and are where skewed sites pull apart. With V holding
them, and e their shares of the inputs' energy, the gradient G becomes G P:

    P = gain (I - V diag(1 - f) Vᵀ)        f = (damping + the others' mean share) / (damping + e)

The gain keeps trace(P A) = trace(A). While the sites agree that the layer has further to go along
V, shrinking would only hold it back, so P is blended with I.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, optim

from fedstride.common.training.weights import widened
from fedstride.worker.preconditioning.layers import Layer
from fedstride.worker.preconditioning.sketch import Spectrum
from fedstride.worker.training.hooks import groups_of

DAMPING = 0.2  # of the mean share
LARGEST_GAIN = 30.0
ALIGNED = 0.5, 0.8  # over this range of a layer's alignment, P turns into I
_ADDING_DECAY = (
    *(optim.SGD, optim.ASGD, optim.Adagrad, optim.Adadelta, optim.RMSprop),
    *(optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam),
)


class Preconditioner:
    """Takes one round's gradients."""

    def __init__(self, spectra: Mapping[Layer, Spectrum], optimizer: Any) -> None:
        decays = _decays(optimizer)
        self._layers = {
            layer: _LayerPreconditioner(layer, spectrum, decays)
            for layer, spectrum in spectra.items()
            if spectrum.shares.any() and layer.moves_freely(decays)
        }

    def apply(self) -> None:
        """Change the gradients in place. It waits for a GPU once, and not for each layer."""
        layers = [each for layer, each in self._layers.items() if layer.has_dense_gradients()]
        if not (lengths := [length for each in layers for length in each.measure()]):
            return
        numbers = iter(torch.stack([each.to(lengths[0].device) for each in lengths]).tolist())
        for each, whole, along in zip(layers, numbers, numbers, strict=True):
            each.apply(whole, along)

    def note_move(self, anchor_of: Callable[[Tensor], Tensor]) -> None:
        """Call this before the first step, to have each layer's `alignment` at the end."""
        for each in self._layers.values():
            each.note_move(anchor_of)

    def alignment(self, layer: Layer) -> float | None:
        return self._layers[layer].alignment() if layer in self._layers else None


def _decays(optimizer: Any) -> dict[int, float]:
    """By id, each parameter that it moves, and the multiple of it that it adds to its gradient."""
    if isinstance(optimizer, optim.LBFGS):  # its line search needs true gradients
        return {}
    decays: dict[int, float] = {}
    for group in groups_of(optimizer):
        adds = isinstance(optimizer, _ADDING_DECAY) and not group.get("decoupled_weight_decay")
        sign = -1 if group.get("maximize") else 1
        decay = sign * float(group.get("weight_decay", 0)) if adds else 0.0
        if group.get("lr") != 0:
            decays |= dict.fromkeys(map(id, group["params"]), decay)
    return decays


class _LayerPreconditioner:
    def __init__(self, layer: Layer, spectrum: Spectrum, decays: Mapping[int, float]) -> None:
        _, directions, shares, alignment = spectrum
        width, rank = directions.shape
        rest, damping = max(0.0, 1 - float(shares.sum())), DAMPING / width
        factors = ((damping + rest / (width - rank)) / (damping + shares)).clamp(max=1)
        self._gain = 1 / max(1 / LARGEST_GAIN, float((factors * shares).sum()) + rest)
        self._plain = float(np.interp(alignment, ALIGNED, (0, 1)))
        removed = (directions * (1 - factors).sqrt()).to(widened(layer.weight[:0]))
        self._layer, self._of_bias = layer, removed[-1]
        self._of_weight = removed[: width - (layer.bias is not None)]
        self._decays = [(each, decays[id(each)]) for each in layer.parameters if decays[id(each)]]
        self._before = self._after = 0.0  # the round's sums of G·G, and of G·GP without the gain
        self._move: Tensor | None = None

    def note_move(self, anchor_of: Callable[[Tensor], Tensor]) -> None:
        self._move = self._along(*self._layer.matrices(lambda own: own - anchor_of(own)))
        self._descent = torch.zeros_like(self._move)

    def alignment(self) -> float | None:
        if self._move is None:
            return None
        lengths = float(self._move.norm()) * float(self._descent.norm())
        return (
            float((self._move * self._descent).sum()) / lengths if 0 < lengths < math.inf else None
        )

    def measure(self) -> tuple[Tensor, Tensor]:
        """The lengths of the gradient, and of the part that is to be removed from it."""
        self._add_decay(1)
        matrix, bias = self._layer.gradients()
        self._strong, whole = self._along(matrix, bias), torch.linalg.vector_norm(matrix)
        if bias is not None:
            whole = whole.hypot(torch.linalg.vector_norm(bias))
        return whole, torch.linalg.vector_norm(self._strong)

    def apply(self, whole: float, along: float) -> None:
        """Precondition, with a gain that promises no more descent than the gradients did.

        A site whose inputs miss the federation's strong directions would otherwise diverge. The
        sums span the round, since a limit on each step would slight the rare examples.
        """
        if not math.isfinite(whole):  # the optimiser may skip this step
            return
        self._before += whole * whole
        self._after += whole * whole - along * along
        is_safe = self._gain * self._after <= self._before
        gain = (self._gain if is_safe else self._before / self._after) * (1 - self._plain)
        scales = {"beta": gain + self._plain, "alpha": -gain}
        matrix, bias = self._layer.gradients()
        matrix.addmm_(self._strong, self._of_weight.T, **scales)
        if bias is not None:
            bias.addmv_(self._strong, self._of_bias, **scales)
        self._layer.set_gradients(matrix, bias)
        self._add_decay(-1)
        if self._move is not None:
            self._descent -= self._strong

    def _along(self, matrix: Tensor, bias: Tensor | None) -> Tensor:
        along = torch.mm(matrix, self._of_weight, out=matrix.new_empty(0))  # never autocast
        return along if bias is None else along.addr_(bias, self._of_bias)

    def _add_decay(self, sign: int) -> None:
        """Weight decay is preconditioned too, or training would end at another optimum."""
        parameter: Any
        for parameter, decay in self._decays:
            parameter.grad.add_(parameter, alpha=sign * decay)
