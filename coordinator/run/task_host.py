"""Runs the task's own code on the coordinator: scoring on holdout data, and saving."""

from dataclasses import dataclass
from pathlib import Path

import torch

from fedstride.common.errors import users_code
from fedstride.common.job.schema import Job
from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob, map_file
from fedstride.common.training.batches import Batches
from fedstride.common.training.devices import DeviceChoice, make_current
from fedstride.common.training.evaluation import evaluate
from fedstride.common.training.seeding import seed_everything
from fedstride.common.training.task import Task
from fedstride.common.training.weights import Weights, move
from fedstride.coordinator.run.store import RunStore


@dataclass
class Holdout:
    task: Task
    weights: Weights
    batches: Batches
    seed: int
    device: torch.device

    @classmethod
    @users_code()
    def of(cls, task: Task, weights: Weights, job: Job, choice: DeviceChoice) -> "Holdout | None":
        """None for a task with no such data, so that its model need not stay in memory."""
        seed_everything(job.seed, "holdout data")
        if (data := task.holdout_data()) is None:
            return None
        device = choice.open(weights.model)
        move(weights.model, device)
        return cls(task, weights, Batches(data, job.local.batch_size, device), job.seed, device)

    def score(self, checkpoint: Path, number: int) -> dict[str, float]:
        make_current(self.device)
        self.weights.refresh()
        self.weights.load(self.weights.manifest.moving, map_file(checkpoint))
        seed_everything(self.seed, "holdout", number)
        self.batches.forget()
        with users_code():
            return evaluate(self.task, self.weights.model, self.batches.counted()).means


@dataclass
class Saver:
    task: Task
    weights: Weights
    store: RunStore

    def save(self, moving: Blob) -> None:
        """The folder appears whole or not at all."""
        weights, folder = self.weights, self.store.folder.saved
        weights.refresh()
        weights.load(weights.manifest.moving, map_file(self.store.path(moving)))
        draft = folder.with_name(f".{folder.name}.draft")
        for stale in (folder, draft):
            files.remove_folder(stale)
        files.make_folder(draft)
        with users_code():
            self.task.save(weights.model.eval(), draft)
        files.sync(*draft.rglob("*"), draft)
        draft.replace(folder)
        files.sync(folder.parent)
