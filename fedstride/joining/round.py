"""What the body of a script's loop is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedstride.common.site import Site
from fedstride.worker.training.trainer import Losses


@dataclass(frozen=True)
class Round:
    number: int
    """From 1. It may skip rounds that this site is not chosen for, or repeat one."""
    site: Site
    seed: int
    """Derived from the job's seed, the round and the site. Seeding with it is up to the script."""
    lr: float
    """The job's local.lr, for a script that wants to follow it."""
    options: dict[str, Any]
    is_withdrawn: Callable[[], bool] = field(repr=False)
    """Whether the round has gone on without this site. Every rank must ask, or none."""
    losses: Losses = field(default_factory=Losses, repr=False)

    def report(self, loss: Tensor | float, examples: int = 1) -> None:
        """A batch's mean training loss. The round's is their mean, weighted by `examples`."""
        if not isinstance(loss, Tensor):
            loss = torch.tensor(loss, dtype=torch.float64, device="cpu")
        self.losses.add(loss, examples)
