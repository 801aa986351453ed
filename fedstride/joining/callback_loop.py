"""`join` for a trainer that owns the loop, and only calls back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.common.storage.blobs import Blob
from fedstride.joining.api import membership_of, start
from fedstride.joining.loaders import examples_drawn
from fedstride.joining.model import weights_of
from fedstride.joining.round import Round
from fedstride.joining.script import Evaluate, Script


class CallbackLoop:
    """Takes the arguments of `join`. By default a round is an epoch, of `batches` batches."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loaders: Sequence[object],
        accumulation: int,
        batches: float | None,
        *,
        examples: int | None = None,
        steps: int | None = None,
        evaluate: Evaluate | None = None,
        test_examples: int | None = None,
        **where: Any,
    ) -> None:
        if examples is None and None not in (drawn := list(map(examples_drawn, loaders))):
            examples = sum(filter(None, drawn))
        if steps is None and batches and batches < float("inf"):
            steps = -(-int(batches) // accumulation)
        if examples is None or steps is None:
            missing = ["examples="] * (examples is None) + ["steps="] * (steps is None)
            raise FedstrideError(
                f"The training data has no length, so give Join {' and '.join(missing)}."
            )
        self._script = Script(model, optimizer, examples, steps, evaluate, test_examples)
        self._rounds = start(self._script, membership_of(**where))
        self._model, self._steps, self._taken, self._start = model, steps, 0, ""
        self.round: Round | None = None
        """None once the job is done."""

    def begin(self, progress: Mapping[str, Any]) -> None:
        """Waits for the first round. If a checkpoint's `progress` is of that round, goes on."""
        restore = _snapshot(self._model) if progress.get("steps") else None
        self._turn()
        if restore and self.round and progress["start"] == self._start:
            restore()
            self._taken = self._script.hooks.taken = progress["steps"]
            self.turn_if_due()

    @property
    def progress(self) -> dict[str, Any]:
        """For a checkpoint: how many steps its weights are from which start."""
        return {"start": self._start, "steps": self._taken if self.round else 0}

    @property
    def is_due(self) -> bool:
        return self.round is not None and self._taken >= self._steps

    def report(self, loss: Tensor | float, examples: int) -> None:
        if self.round:
            self.round.report(loss, examples)

    def count_step(self) -> None:
        self._taken += 1
        if not self.round:  # a trainer may not stop the moment that it is asked to
            self._restore_final()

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

    def _turn(self) -> None:
        self.round, self._taken = next(self._rounds, None), 0
        if self.round:  # the seed stands for the site and the round, and the bytes for the global
            weights = weights_of(self._model)
            self._start = (
                f"{self.round.seed}-{Blob.of(weights.pack(weights.manifest.moving)).digest}"
            )
        else:
            self._restore_final = _snapshot(self._model)


def _snapshot(model: nn.Module) -> Callable[[], None]:
    """Copies all but the frozen tensors. The function that it returns puts them back."""
    weights = weights_of(model)
    saved = memoryview(bytearray().join(weights.pack(weights.manifest.moving)))

    def restore() -> None:
        weights.refresh()
        weights.load(weights.manifest.moving, saved)

    return restore
