"""The default method: `stride`, with preconditioned gradients and a schedule. Each step is:

    v = optimizer_step(w, gradient P)
    w = v + beta * (v - anchor)

P comes from the last round's sketch of all sites' inputs, so it is the same at every site.
"""

from collections.abc import Mapping

import numpy as np
import torch

from fedstride.common.algorithm import Algorithm, LocalRound
from fedstride.common.sketches import SKETCH
from fedstride.worker.preconditioning.layers import find_layers
from fedstride.worker.preconditioning.preconditioner import Preconditioner
from fedstride.worker.preconditioning.recorder import Recorder
from fedstride.worker.preconditioning.sketch import open_sketches
from fedstride.worker.stride import Stride, beta_for


class Preconditioned(Algorithm):
    """Sketches this round's inputs, and preconditions by the last round's sketch."""

    anchored = True

    def begin(self, local: LocalRound) -> None:
        own = local.sums.get(SKETCH, torch.zeros(0, device="cpu"))
        layers = find_layers(local.model, local.parameters) if len(own) else []
        spectra, self._sketches = open_sketches(layers, own, local.arrays.get(SKETCH))
        self._recorder = Recorder(self._sketches, local.steps)
        local.cleanup.callback(self._recorder.close)
        self._preconditioner = Preconditioner(spectra, local.optimizer)
        if local.anchor:
            anchors = dict(zip(map(id, local.parameters), local.anchor, strict=True))
            self._preconditioner.note_move(lambda parameter: anchors[id(parameter)])

    def before_step(self, local: LocalRound) -> None:
        self._preconditioner.apply()

    def after_step(self, local: LocalRound) -> None:
        super().after_step(local)
        self._recorder.next_step()

    def finish(self, local: LocalRound) -> None:
        for layer, sketch in self._sketches.items():
            sketch.write(self._preconditioner.alignment(layer))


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
        Stride.__init__(self, momentum)
        self.anchored |= precondition

    def begin(self, local: LocalRound) -> None:
        super().begin(local)
        local.pace = self._pace(local.number, local.numbers)
        if self.adam_betas and isinstance(local.optimizer, (torch.optim.Adam, torch.optim.AdamW)):
            local.betas = self.adam_betas
            # Not at a site that is seldom chosen, since a simulation would store thousands.
            local.keeps_optimizer = local.gap == 1 or local.number == 1
        if local.anchor and (momentum := local.numbers.get("momentum")):
            self.set_anchors(local.anchor, beta_for(momentum / local.gap, local.steps))

    def _pace(self, number: int, numbers: Mapping[str, float]) -> float:
        cooled = self.first_pace * (1 + (number - 1) / self.cooling) ** -0.5
        # Momentum makes up for a low pace, so it is raised again when the momentum has restarted.
        without_momentum = 1 - numbers.get("momentum", 0.0) - numbers.get("ahead", 0.0)
        least = max(cooled, 1 - self.momentum, self.first_pace * without_momentum)
        least *= numbers.get("backoff", 1.0)
        return float(np.interp(numbers.get("alignment", 0.0), self.aligned, (least, 1)))
