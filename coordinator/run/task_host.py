"""Runs the task's own code on the coordinator: its model, its holdout data and its `save`.

This is the coordinator's only use of torch. A job with no task never imports it.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_model
from torch import nn

from fedstride.common.analysis.description import Description
from fedstride.common.analysis.questions import Asking, Fit
from fedstride.common.errors import FedstrideError, users_code
from fedstride.common.job.reading import with_defaults
from fedstride.common.job.schema import Job
from fedstride.common.logs import log
from fedstride.common.scoring.tally import Tally
from fedstride.common.storage.blobs import Blob, map_file
from fedstride.common.training.batches import Batches
from fedstride.common.training.built_in import (
    BuiltInTask,
    is_described,
    is_only_described,
    scores_of,
)
from fedstride.common.training.devices import make_current, use_device
from fedstride.common.training.evaluation import Evaluation, evaluate
from fedstride.common.training.loading import find_task, make_model, make_task, seed_everything
from fedstride.common.training.tallying import own_scores
from fedstride.common.training.task import Task, overrides, save_whole
from fedstride.common.training.weights import Weights, move, size_observers


class TaskHost:
    def __init__(
        self, job: Job, folder: Path, device: str, threads: int | None, findings: bytes
    ) -> None:
        """Builds the task, but not yet its model, which may have to wait for `findings`."""
        self._folder, self._choice = folder, use_device(device, threads)
        self.task = make_task(task_class := find_task(job.task, folder), job, findings)
        if isinstance(self.task, BuiltInTask):
            given, job = job, with_defaults(job, self.task.job_defaults(job, folder))
            if job.options != given.options:
                self.task = make_task(task_class, job, findings)
        self.sent = self.job = job
        """The job as the sites are sent it, and with the task's default scores too."""
        self.is_described = is_described(self.task, job)
        self.built_in = self.task if isinstance(self.task, BuiltInTask) else None

    def fit(self, description: Description) -> Asking[Fit | None]:
        """Ask a built-in task's further questions, unless the job only describes the data."""
        if self.built_in and not is_only_described(self.job):
            return (yield from self.built_in.fit(description))
        return None

    def build_model(self) -> None:
        job, model = self.job, make_model(self.task)
        if (scores := scores_of(self.task, job)) != job.scores:
            self.job = job.model_copy(update={"scores": scores})
        if job.weights:
            _load_checkpoint(model, self._folder / Path(job.weights).expanduser())
        self.weights = Weights(model)
        self.has_tests = overrides(self.task, "test_data")
        self.saves = overrides(self.task, "save")
        self.holdout: Batches | None = None
        self.own_scores: Callable[[Tally], dict[str, float]] | None = None
        """Computes the task's own pooled metrics, if it has any."""
        if overrides(self.task, "pooled_metrics"):
            self.own_scores = partial(_own_scores, self.task)

    def open(self, frozen: Blob, path: Path) -> None:
        """Takes up the run's frozen tensors, which are at `path`, and opens the holdout data."""
        weights, packing = self.weights, self.weights.manifest.frozen
        # Only if they differ, since loading turns a memory-mapped base into a private copy.
        if Blob.of(weights.pack(packing)) != frozen:
            weights.load(packing, map_file(path))
        if weights.manifest.personal.tensors:
            if overrides(self.task, "holdout_data"):
                log.warning("no holdout data is scored, since only the sites hold a whole model")
            return
        with users_code():
            seed_everything(self.job.seed, "holdout data")
            if (data := self.task.holdout_data()) is not None:
                self._device = self._choice.open(weights.model)
                move(weights.model, self._device)
                self.holdout = Batches(data, self.job.local.batch_size, self._device)

    @users_code()
    def score(self, model: Path, number: int, grid: bytes) -> Evaluation:
        """Score the model on the holdout data."""
        assert self.holdout is not None
        make_current(self._device)
        self._load(model)
        seed_everything(self.job.seed, "holdout", number)
        self.holdout.forget()
        batches = self.holdout.counted()
        return evaluate(self.task, self.weights.model, batches, self.job.scores, grid)

    def save(self, model: Path, personal: Path | None, folder: Path) -> None:
        self._load(model)
        if personal:
            self.weights.load(self.weights.manifest.personal, map_file(personal))
        save_whole(self.task, self.weights.model, folder)

    def _load(self, model: Path) -> None:
        self.weights.refresh()
        self.weights.load(self.weights.manifest.moving, map_file(model))


@users_code()
def _own_scores(task: Task, tally: Tally) -> dict[str, float]:
    return own_scores(tally, task.pooled_metrics())


def _load_checkpoint(model: nn.Module, path: Path) -> None:
    if not path.is_file():
        raise FedstrideError(f"The weights file {path} does not exist.")
    size_observers(model)
    try:
        missing, extra = load_model(model, path, strict=False)
    except SafetensorError as error:
        raise FedstrideError(
            f"{path} is not a safetensors file of weights ({error!s:.100}). Write it with "
            "fedstride.save_weights(model, path)."
        ) from None
    except RuntimeError as error:
        problem = " ".join(str(error).split())
    else:
        unknown = set(extra) - model.state_dict().keys()  # it counts a tied tensor's other names
        parts = [f"it lacks {min(missing)}"] if missing else []
        problem = ", and ".join(parts + ([f"the model has no {min(unknown)}"] if unknown else []))
    if problem:
        raise FedstrideError(f"{path} does not fit the task's model: {problem:.400}.")
