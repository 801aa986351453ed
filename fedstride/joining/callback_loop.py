"""`join` for a trainer that owns the loop, and only calls back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.common.storage.blobs import Blob
from fedstride.joining.api import membership_of, start
from fedstride.joining.evaluation import Evaluate, Scorer, in_eval_mode
from fedstride.joining.loaders import examples_drawn
from fedstride.joining.script import Round, Script
from fedstride.joining.session import weights_of

type Validate = Callable[[Scorer], None]
"""Runs the trainer's validation loop for the scorer alone, unseen by callbacks and loggers."""


class _TrainerScript(Script):
    """Scores by the trainer's validation loop. A round waits, in case the trainer runs it."""

    validate: Validate | None = None
    waiting: Scorer | None = None

    def _score(self, scorer: Scorer, round_: Round | None) -> Iterable[Round]:
        if self._evaluate or not self.validate:
            yield from super()._score(scorer, round_)
            return
        if round_:
            self.waiting = scorer
            yield round_
            self.waiting = None
        if scorer.means is None:
            with in_eval_mode(self.model), torch.random.fork_rng(devices=[]):
                self.validate(scorer)


class CallbackLoop:
    """Takes the arguments of `join`. By default a round is an epoch, of `batches` batches."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loaders: Sequence[object],
        accumulation: int,
        batches: float | None,
        validate: Validate | None = None,
        rewind: Callable[[], None] | None = None,
        /,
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
        self._script = _TrainerScript(model, optimizer, examples, steps, evaluate, test_examples)
        self._script.validate, self._script.rewind = validate, rewind or self._script.rewind
        self._rounds = start(self._script, membership_of(**where))
        self._model, self._steps, self._taken, self._start = model, steps, 0, ""
        self.round: Round | None = None
        """None once the job is done."""

    def begin(self, progress: Mapping[str, Any]) -> None:
        """Waits for the first round. If a checkpoint's `progress` is of that round, goes on."""
        restore = _snapshot(self._model) if progress.get("steps") else None
        self._next_round()
        if restore and self.round and not self.is_own and progress["start"] == self._start:
            self.start_training()
            restore()
            self._taken = self._script.hooks.taken = progress["steps"]
            self.next_round_if_due()

    @property
    def progress(self) -> dict[str, Any]:
        """For a checkpoint: how many steps its weights are from which start."""
        return {"start": self._start, "steps": self._taken if self.round and not self.is_own else 0}

    @property
    def is_own(self) -> bool:
        """Whether the model is the site's baseline, or is being fine-tuned."""
        return self.round is not None and self.round.is_own

    @property
    def is_due(self) -> bool:
        return self.round is not None and self._taken >= self._steps

    def scorer(self) -> Scorer | None:
        """For a validation of the trainer's own, if the model is a global not yet scored."""
        scorer = self._script.waiting
        is_wanted = scorer and scorer.means is None and self._mark() == self._start
        return scorer if is_wanted else None

    def start_training(self) -> None:
        """Call before each batch. It scores the round's global, unless the trainer has done so."""
        if self._script.waiting:
            next(self._rounds)

    def report(self, loss: Tensor | float, examples: int) -> None:
        if self.round:
            self.round.report(loss, examples)

    def count_step(self) -> None:
        self._taken += 1
        if not self.round:  # a trainer may not stop the moment that it is asked to
            self._restore_final()

    def next_round_if_due(self) -> None:
        if self.is_due:
            self._next_round()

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
        else:
            self._restore_final()

    def _next_round(self) -> None:
        self.round, self._taken = next(self._rounds, None), 0
        if self.round:
            self._start = self._mark()
        else:
            self._restore_final = _snapshot(self._model)

    def _mark(self) -> str:
        """The seed stands for the site and the round, and the bytes for the model."""
        assert self.round
        weights = weights_of(self._model)
        return f"{self.round.seed}-{Blob.of(weights.pack(weights.manifest.moving)).digest}"


def _snapshot(model: nn.Module) -> Callable[[], None]:
    """Copies all but the frozen tensors. The function that it returns puts them back."""
    weights = weights_of(model)  # by the model's own roles, personal tensors are moving ones
    saved = memoryview(bytearray().join(weights.pack(weights.manifest.moving)))

    def restore() -> None:
        weights.refresh()
        weights.load(weights.manifest.moving, saved)

    return restore
