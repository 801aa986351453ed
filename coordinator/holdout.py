"""Scores globals on the coordinator's own data."""

from dataclasses import dataclass
from pathlib import Path

import torch

from fedstride.common.batches import Batches
from fedstride.common.blobs import map_file
from fedstride.common.devices import DeviceChoice, make_current
from fedstride.common.errors import users_code
from fedstride.common.evaluation import evaluate
from fedstride.common.job import Job
from fedstride.common.randomness import seed_everything
from fedstride.common.task import Task
from fedstride.common.weights import Weights, move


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
