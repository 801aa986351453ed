"""Shrinks a layer's gradient along its inputs' strongest directions, and lengthens the rest.

Those directions bound the learning rate, and are where skewed sites pull apart. With V holding
them, and e their shares of the inputs' energy, the gradient G becomes G P:

    P = gain (I - V diag(1 - f) Vᵀ)        f = (damping + the others' mean share) / (damping + e)

The gain keeps trace(P A) = trace(A), so that the learning rate keeps its meaning.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedstride.common.training.weights import widened
from fedstride.worker.preconditioning.layers import Layer
from fedstride.worker.preconditioning.sketch import Spectrum

DAMPING = 0.2  # of the mean share
LARGEST_GAIN = 30.0


class Preconditioner:
    """Takes one round's gradients."""

    def __init__(self, spectra: Mapping[Layer, Spectrum]) -> None:
        self._layers = [_LayerPreconditioner(*pair) for pair in spectra.items()]

    def apply(self) -> None:
        """Change the gradients in place. It waits for a GPU once, and not for each layer."""
        layers = [each for each in self._layers if each.layer.has_dense_gradients()]
        if not (lengths := [length for each in layers for length in each.measure()]):
            return
        numbers = iter(torch.stack([each.to(lengths[0].device) for each in lengths]).tolist())
        for each, whole, along in zip(layers, numbers, numbers, strict=True):
            each.apply(whole, along)


class _LayerPreconditioner:
    def __init__(self, layer: Layer, spectrum: Spectrum) -> None:
        _, directions, shares = spectrum
        width, rank = directions.shape
        rest, damping = max(0.0, 1 - float(shares.sum())), DAMPING / width
        factors = ((damping + rest / (width - rank)) / (damping + shares)).clamp(max=1)
        self._gain = 1 / max(1 / LARGEST_GAIN, float((factors * shares).sum()) + rest)
        removed = (directions * (1 - factors).sqrt()).to(widened(layer.weight[:0]))
        self.layer, self._of_bias = layer, removed[-1]
        self._of_weight = removed[: width - (layer.bias is not None)]
        self._before = self._after = 0.0  # the round's sums of G·G, and of G·GP without the gain

    def measure(self) -> tuple[Tensor, Tensor]:
        """The lengths of the gradient, and of the part that is to be removed from it."""
        matrix, bias = self.layer.gradients()
        self._along = torch.mm(matrix, self._of_weight, out=matrix.new_empty(0))  # never autocast
        whole = torch.linalg.vector_norm(matrix)
        if bias is not None:
            self._along.addr_(bias, self._of_bias)
            whole = whole.hypot(torch.linalg.vector_norm(bias))
        return whole, torch.linalg.vector_norm(self._along)

    def apply(self, whole: float, along: float) -> None:
        """Precondition, with a gain that promises no more descent than the gradients did.

        A site whose inputs miss the federation's strong directions would otherwise diverge. The
        sums span the round, since a limit on each step would slight the rare examples.
        """
        self._before += whole * whole
        self._after += whole * whole - along * along
        is_safe = self._gain * self._after <= self._before
        gain = self._gain if is_safe else self._before / self._after
        matrix, bias = self.layer.gradients()
        matrix.addmm_(self._along, self._of_weight.T, beta=gain, alpha=-gain)
        if bias is not None:
            bias.addmv_(self._along, self._of_bias, beta=gain, alpha=-gain)
        self.layer.set_gradients(matrix, bias)
