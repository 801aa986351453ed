"""Takes a site's test scores from a Lightning module's validation, on its first loader."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedstride.common.errors import SharedError
from fedstride.joining.evaluation import Scorer
from fedstride.joining.loaders import batch_size
from fedstride.joining.trainers import named_means, replaced

_LOSSES = (
    *(functional.cross_entropy, functional.nll_loss, functional.binary_cross_entropy_with_logits),
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
)


class Validation(Callback):
    """Watches a validation, and gives its batches and its logged means to a scorer."""

    def __init__(self, scorer: Scorer | None = None) -> None:
        self._given, self._scorer = scorer, scorer
        self._watching = ExitStack()

    def on_validation_batch_start(
        self, trainer: Trainer, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not (batch_idx or dataloader_idx):  # by now, a callback may have swapped the weights
            self._scorer = self._wanted_scorer()
        if self._scorer and self._scorer.tallier and not dataloader_idx:
            self._losses = self._watching.enter_context(_LossCalls())

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._stop_watching()
        if self._scorer and not dataloader_idx:
            loaders = CombinedLoader(trainer.val_dataloaders).flattened[:1]
            self._scorer.count(examples_in(batch, batch_idx, loaders), batch)
            if self._scorer.tallier:
                self._scorer.tallier.add(*_outputs_and_targets(outputs, batch, self._losses.pairs))

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if not (self._scorer and (results := trainer._results) is not None):
            return
        logged: dict[str, Tensor] = {}
        for index in (0, None):  # the second holds what belongs to no one of several loaders
            with replaced(results, dataloader_idx=index):
                logged |= results.metrics(on_step=False)["callback"]
        # With on_step=True, a mean is there under two names.
        twins = {f"{name}_epoch" for name in logged}
        means = {x.removesuffix("/dataloader_idx_0"): logged[x] for x in logged if x not in twins}
        self._scorer.means, self._scorer = named_means(means), None

    def _wanted_scorer(self) -> Scorer | None:
        return self._given

    def _stop_watching(self) -> None:
        self._watching.close()


def validate(trainer: Any, scorer: Scorer) -> None:
    """Run a copy of the validation loop, which leaves no trace in callbacks, logs or progress."""
    epoch_loop, watcher = trainer.fit_loop.epoch_loop, Validation(scorer)
    connector = type(trainer._logger_connector)(trainer)
    connector._callback_metrics.update(trainer._logger_connector._callback_metrics)
    connector.log_metrics = lambda *_, **__: None
    with replaced(trainer.state, stage=RunningStage.VALIDATING):
        epoch_loop.val_loop.setup_data()
        loop = copy.copy(epoch_loop.val_loop)
        loop.batch_progress, loop._results = type(loop.batch_progress)(), type(loop._results)(False)
        loop._restarting, loop._seen_batches_per_dataloader = False, defaultdict(int)
        with (
            replaced(epoch_loop, val_loop=loop),
            replaced(trainer, callbacks=[watcher], _logger_connector=connector, _last_val_time=0),
            watcher._watching,
        ):
            loop.run()


def examples_in(batch: Any, index: int, loaders: Sequence[Any]) -> int:
    if all(sizes := [batch_size(loader, index) for loader in loaders]):
        return sum(filter(None, sizes))
    with suppress(MisconfigurationException):  # it holds no tensor
        return int(extract_batch_size(batch))
    return 1


class _LossCalls(TorchFunctionMode):
    """Notes the outputs and the targets of each call of a standard loss."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _LOSSES and kwargs.get("ignore_index", -100) == -100:
            self.pairs.append(args[:2])
        return func(*args, **kwargs)


def _outputs_and_targets(
    returned: Any, batch: Any, losses: list[tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """What the step returned, or else what its one loss compared with the batch's labels."""
    if isinstance(returned, Mapping):
        names = ("outputs", "logits"), ("targets", "labels")
        returned = [returned[name] for either in names for name in either if name in returned]
    labels = batch[1] if isinstance(batch, Sequence) and len(batch) == 2 else None
    match returned:
        case Tensor() as outputs, Tensor() as targets if outputs.ndim and outputs is not labels:
            return outputs, targets
    if len(losses) == 1 and isinstance(labels, Tensor):
        [(outputs, targets)] = losses
        if targets.flatten().equal(labels.flatten().to(targets)):
            return outputs, targets
    raise SharedError(
        "The job has pooled scores, so validation_step must return the batch's outputs and "
        "targets, as in: return logits, labels"
    )
