"""`join` for a trainer that owns the loop, and only calls back."""

from collections.abc import Sized
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.joining.api import join
from fedstride.joining.model import weights_of
from fedstride.joining.round import Round


class Turns:
    """A round is an epoch of `loader`, unless the `options` for `join` give other `steps`."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loader: object,
        accumulation: int,
        batches: float,
        options: dict[str, Any],
    ) -> None:
        dataset = getattr(loader, "dataset", None)
        if isinstance(dataset, Sized):
            options = {"examples": len(dataset)} | options
        if 0 < batches < float("inf"):
            options = {"steps": -(-int(batches) // accumulation)} | options
        if missing := [f"{name}=" for name in ("examples", "steps") if name not in options]:
            raise FedstrideError(
                f"The training data has no length, so give Join {' and '.join(missing)}."
            )
        self._model, self._steps = model, options["steps"]
        self._rounds = join(model, optimizer, **options)
        self.round: Round | None = None
        """None once the job is done."""
        self._turn()

    @property
    def is_due(self) -> bool:
        return self.round is not None and self._taken >= self._steps

    def report(self, loss: Tensor | float, weight: int = 1) -> None:
        if self.round:
            self.round.report(loss, weight)

    def count_step(self) -> None:
        self._taken += 1

    def turn_if_due(self) -> None:
        if self.is_due:
            self._turn()

    def leave(self) -> None:
        self._rounds.close()

    def end(self) -> None:
        self.leave()
        if self.round:
            log.warning(
                "the trainer stopped before round %d was over, so this site has left the job. "
                "To stay to its end, allow the trainer more epochs or steps.",
                self.round.number,
            )
        elif self._taken:  # a trainer may not stop the moment that it is asked to
            weights = weights_of(self._model)
            weights.load(weights.manifest.moving, memoryview(self._result))

    def _turn(self) -> None:
        self.round, self._taken = next(self._rounds, None), 0
        if not self.round:
            weights = weights_of(self._model)
            self._result = bytearray().join(weights.pack(weights.manifest.moving))
