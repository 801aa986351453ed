"""Runs the task's own code on the coordinator: its model, its holdout data and its `save`.

This is the coordinator's only use of torch. A job that names `weights` never imports it.
"""

from pathlib import Path

from fedstride.common.errors import users_code
from fedstride.common.job.schema import Job
from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob, map_file
from fedstride.common.training.batches import Batches
from fedstride.common.training.devices import make_current, use_device
from fedstride.common.training.loading import build, find_task, seed_everything
from fedstride.common.training.task import evaluate, overrides
from fedstride.common.training.weights import Weights, move


class TaskHost:
    def __init__(self, job: Job, folder: Path, device: str, threads: int | None) -> None:
        self._job, self._choice = job, use_device(device, threads)
        self._task, model = build(find_task(job.task, folder), job)
        self.weights = Weights(model)
        self.has_tests = overrides(self._task, "test_data")
        self.saves = overrides(self._task, "save")
        self.holdout: Batches | None = None

    def open(self, frozen: Blob, path: Path) -> None:
        """Takes up the run's frozen tensors, which are at `path`, and opens the holdout data."""
        weights, packing = self.weights, self.weights.manifest.frozen
        # Only if they differ, since loading turns a memory-mapped base into a private copy.
        if Blob.of(weights.pack(packing)) != frozen:
            weights.load(packing, map_file(path))
        with users_code():
            seed_everything(self._job.seed, "holdout data")
            if (data := self._task.holdout_data()) is not None:
                self._device = self._choice.open(weights.model)
                move(weights.model, self._device)
                self.holdout = Batches(data, self._job.local.batch_size, self._device)

    def score(self, model: Path, number: int) -> dict[str, float]:
        """The model's scores on the holdout data, if there is any."""
        if self.holdout is None:
            return {}
        make_current(self._device)
        self._load(model)
        seed_everything(self._job.seed, "holdout", number)
        self.holdout.forget()
        with users_code():
            return evaluate(self._task, self.weights.model, self.holdout.counted()).means

    def save(self, model: Path, folder: Path) -> None:
        """Has the task write the model into `folder`, which appears whole or not at all."""
        self._load(model)
        draft = folder.with_name(f".{folder.name}.draft")
        for stale in (folder, draft):
            files.remove_folder(stale)
        files.make_folder(draft)
        with users_code():
            self._task.save(self.weights.model.eval(), draft)
        files.sync(*draft.rglob("*"), draft)
        draft.replace(folder)
        files.sync(folder.parent)

    def _load(self, model: Path) -> None:
        self.weights.refresh()
        self.weights.load(self.weights.manifest.moving, map_file(model))
