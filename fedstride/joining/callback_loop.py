"""`join` for a trainer that owns the loop, and only calls back.

It counts the examples in the trainer's loader, through Accelerate's and Lightning's wrappers.
"""

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

from torch import Tensor, nn
from torch import distributed as dist
from torch.optim import Optimizer
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.common.storage.blobs import Blob
from fedstride.common.training.batches import count_drawn
from fedstride.joining.api import membership_of, start
from fedstride.joining.evaluation import Evaluate
from fedstride.joining.script import Round, Script
from fedstride.joining.session import weights_of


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
        self._next_round()
        if restore and self.round and progress["start"] == self._start:
            restore()
            self._taken = self._script.hooks.taken = progress["steps"]
            self.next_round_if_due()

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

    def _next_round(self) -> None:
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


def length(data: Any) -> int | None:
    """The length, or None for a stream, whose loader has a `__len__` that raises."""
    try:
        return len(data)
    except TypeError:
        return None


def examples_drawn(loader: Any) -> int | None:
    """What all the ranks of this site draw in an epoch, but no more than there are to draw from."""
    dataset = getattr(loader, "dataset", None)
    if (held := length(dataset)) is None or isinstance(dataset, IterableDataset):
        return held
    batches, shards = _batch_sampler(loader)
    sampler = getattr(batches, "sampler", None) if batches is not None else loader.sampler
    if isinstance(sampler, DistributedSampler):  # it pads the ranks' shares to one length
        held = min(held, length(sampler.dataset) or 0)
    drawn = count_drawn(sampler, batches) if isinstance(sampler, Sized) or length(batches) else held
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    return min(held, drawn * ranks // shards)


def batch_size(loader: Any, index: int) -> int | None:
    """The examples in that batch of an epoch; None if only the batch itself can tell."""
    batches, shards = _batch_sampler(loader)
    if type(batches) is not BatchSampler or not (drawn := length(batches.sampler)):
        return None
    size = batches.batch_size  # Accelerate fills a shard's last batch
    return size if shards > 1 else min(size, drawn - index % len(batches) * size)


def _batch_sampler(loader: Any) -> tuple[Any, int]:
    """The one that was made for the loader, and among how many ranks Accelerate deals it out."""
    batches = getattr(loader, "batch_sampler", None)
    if batches is None and isinstance(getattr(loader, "sampler", None), BatchSampler):
        batches = loader.sampler
    return getattr(batches, "batch_sampler", batches), getattr(batches, "num_processes", 1)
