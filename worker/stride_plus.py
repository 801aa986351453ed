"""The default method: `stride`, with preconditioned gradients and a schedule. Each step is:

    v = optimizer_step(w, gradient P)
    w = v + beta * (v - anchor)

P comes from the last round's sketch of all sites' inputs, so it is the same at every site.
"""

import numpy as np
import torch

from fedstride.common.algorithm import Algorithm, LocalRound
from fedstride.common.sketches import SKETCH
from fedstride.worker.preconditioning.layers import find_layers
from fedstride.worker.preconditioning.preconditioner import Preconditioner
from fedstride.worker.preconditioning.recorder import Recorder
from fedstride.worker.preconditioning.sketch import LayerSketch, parts, ranks_within, spectra
from fedstride.worker.stride import Stride, beta_for
from fedstride.worker.training.hooks import groups_of


class Preconditioned(Algorithm):
    """Sketches this round's inputs, and preconditions by the last round's sketch."""

    def begin(self, local: LocalRound) -> None:
        own = local.sums.get(SKETCH, torch.zeros(0, device="cpu"))
        mean = local.arrays.get(SKETCH)
        if mean is None or len(mean) != len(own):  # none yet, or the job has changed
            mean = own.half()
        layers = find_layers(local.model, local.parameters) if len(own) else []
        ranks = ranks_within(len(own), [layer.width for layer in layers])
        layers = [layer for layer, rank in zip(layers, ranks, strict=True) if rank]
        shapes = tuple(zip((layer.width for layer in layers), filter(None, ranks), strict=True))
        known = dict(zip(layers, spectra(mean.numpy().tobytes(), shapes), strict=True))
        self._sketches = {
            layer: LayerSketch(known[layer].basis, layer.weight.device, part)
            for layer, part in zip(layers, parts(own, shapes), strict=True)
        }
        self._recorder = Recorder(self._sketches, local.steps)
        local.cleanup.callback(self._recorder.close)
        stepped = {id(each) for group in groups_of(local.optimizer) for each in group["params"]}
        if isinstance(local.optimizer, torch.optim.LBFGS):  # its line search needs true gradients
            stepped.clear()
        self._preconditioner = Preconditioner(
            {
                layer: spectrum
                for layer, spectrum in known.items()
                if spectrum.shares.any() and layer.moves_freely(stepped)
            }
        )

    def before_step(self, local: LocalRound) -> None:
        self._preconditioner.apply()

    def after_step(self, local: LocalRound) -> None:
        super().after_step(local)
        self._recorder.next_step()

    def finish(self, local: LocalRound) -> None:
        for sketch in self._sketches.values():
            sketch.write()


class StridePlus(Preconditioned, Stride):
    first_pace = 0.5
    """Momentum multiplies the learning rate, and one that suits FedAvg should still be safe."""
    cooling: float = 10
    """Rounds until the pace is down by the square root of 2."""
    aligned = 0.25, 0.6
    """Over this range of the coordinator's `alignment`, the pace is lifted to 1."""
    adam_betas: tuple[float, float] | None = 0.0, 0.99
    """The anchor takes the place of Adam's first moment. The second is kept across rounds."""

    def __init__(self, momentum: float, precondition: bool) -> None:
        Stride.__init__(self, momentum)  # the coordinator decides on sketches

    def begin(self, local: LocalRound) -> None:
        super().begin(local)
        cooled = self.first_pace * (1 + (local.number - 1) / self.cooling) ** -0.5
        cooled = max(cooled, 1 - self.momentum)  # below that, it would fall behind FedAvg
        local.pace = float(np.interp(local.numbers.get("alignment", 0), self.aligned, (cooled, 1)))
        if self.adam_betas and isinstance(local.optimizer, (torch.optim.Adam, torch.optim.AdamW)):
            local.betas = self.adam_betas
            # Not at a site that is seldom chosen, since a simulation would store thousands.
            local.keeps_optimizer = local.gap == 1 or local.number == 1
        if local.anchor and (momentum := local.numbers.get("momentum")):
            self.set_anchors(local.anchor, beta_for(momentum / local.gap, local.steps))
