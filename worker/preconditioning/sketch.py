"""A sketch of each layer's inputs, whose mean over the sites gives their strongest directions.

With x a row of inputs, A = sum(x xᵀ) / sum(|x|²) is never formed. A site sends A U and Uᵀ A U for
an orthonormal basis U that all sites share. The next basis spans the mean of A U, so each round is
one step of subspace iteration.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedstride.common.sketches import HEAD, largest_rank, sketch_size
from fedstride.worker.preconditioning.layers import Layer

_ROUNDING = 2e-3  # what the core's eigenvalues can be off by, since float16 has 11 bits


class Spectrum(NamedTuple):
    """What the last round's sketch says of one layer's inputs."""

    basis: Tensor
    """The U for this round's sketch."""
    directions: Tensor
    shares: Tensor
    """A's eigenvalue along each direction. They are 0 if no site has sketched the layer."""
    alignment: float = 0.0
    """The sites' mean cosine, along the directions, of their descent with the global's move."""


def ranks_within(size: int, widths: Sequence[int]) -> list[int]:
    """Share `size` numbers evenly among the layers, so that narrow ones get the higher ranks."""
    raises = sorted(
        (rank * width, index, rank)
        for index, width in enumerate(widths)
        for rank in range(1, largest_rank(width) + 1)
    )
    ranks = [0] * len(widths)
    for _, index, rank in raises:
        more = sketch_size(widths[index], rank) - sketch_size(widths[index], ranks[index])
        if more <= size:
            ranks[index], size = rank, size - more
    return ranks


def _parts(sketch: Tensor, shapes: Sequence[tuple[int, int]]) -> Iterator[Tensor]:
    """Each layer's part of the flat sketch, given the layer's width and rank."""
    start = 0
    for width, rank in shapes:
        yield sketch[start : (start := start + sketch_size(width, rank))]


class LayerSketch:
    """One site's sketch of one layer, which ends up in this `part` of its sum."""

    def __init__(self, basis: Tensor, device: torch.device, part: Tensor) -> None:
        self._basis, self._part = basis.to(device), part
        self._product = torch.zeros_like(self._basis)
        self._trace = self._basis.new_zeros(())

    def product(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """What these rows would add to A U, and to A's trace."""
        rows = rows.to(self._basis)
        return rows.T @ (rows @ self._basis), rows.square().sum()

    def add(self, product: Tensor, trace: Tensor) -> None:
        self._product += product
        self._trace += trace

    def write(self, alignment: float | None) -> None:
        """Write the head, A U and Uᵀ A U. With no usable rows, leave zeros."""
        product = (self._product / self._trace).cpu().double()  # which autocast leaves alone
        core = self._basis.cpu().double().T @ product
        head = product.new_tensor([1, alignment is not None, alignment or 0])
        numbers = torch.cat([head, product.flatten(), core.flatten()])
        if numbers.isfinite().all():
            self._part.copy_(numbers.clamp_(-1, 1))


def open_sketches(
    layers: Sequence[Layer], own: Tensor, mean: Tensor | None
) -> tuple[dict[Layer, Spectrum], dict[Layer, LayerSketch]]:
    """Read the last round's `mean`, and begin the sketches that will be written to `own`."""
    if mean is None or len(mean) != len(own):  # none yet, or the job has changed
        mean = own.half()
    ranks = zip(layers, ranks_within(len(own), [layer.width for layer in layers]), strict=True)
    shapes = {layer: (layer.width, rank) for layer, rank in ranks if rank}
    layout = tuple(shapes.values())
    known = dict(zip(shapes, spectra(mean.numpy().tobytes(), layout), strict=True))
    pairs = zip(shapes, _parts(own, layout), strict=True)
    return known, {
        layer: LayerSketch(known[layer].basis, layer.weight.device, part) for layer, part in pairs
    }


@lru_cache(1)  # simulated sites all read the same one
def spectra(mean: bytes, shapes: tuple[tuple[int, int], ...]) -> list[Spectrum]:
    """Read the sites' mean sketch, which is in float16."""
    sketch = torch.from_numpy(np.frombuffer(mean, np.float16).astype(np.float64))
    pairs = zip(_parts(sketch, shapes), shapes, strict=True)
    return [_spectrum(part, *shape) for part, shape in pairs]


def _spectrum(part: Tensor, width: int, rank: int) -> Spectrum:
    """Nyström's approximation, A ≈ (A U) (Uᵀ A U)⁻¹ (A U)ᵀ, by its eigenvectors."""
    sketched, measured, alignment = part[:HEAD].tolist()
    numbers = part[HEAD:] / sketched if sketched > 0 else torch.zeros_like(part[HEAD:])
    product, core = numbers.view(-1, rank).split([width, rank])
    values, vectors = torch.linalg.eigh(core + _ROUNDING * core.diag().diag())
    root = product @ (vectors * torch.where(values > 1e-6, values, torch.inf).rsqrt())
    directions, lengths, _ = torch.linalg.svd(root, full_matrices=False)
    shares = lengths.square() / lengths.square().sum().clamp(min=1)
    # Sites must agree on the basis whatever their processors, and an eigenvector's sign is
    # arbitrary. This factor is unique, since the noise fills any rank that the product lacks.
    noise = torch.from_numpy(np.random.RandomState(0).standard_normal((width, rank)))
    basis, triangle = torch.linalg.qr(product + 1e-8 * noise)
    basis, alignment = basis * triangle.diag().sign(), alignment / measured if measured > 0 else 0
    return Spectrum(basis.float(), directions.float(), shares.float(), alignment)
