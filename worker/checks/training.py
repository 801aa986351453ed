"""Checks that the task builds its model, and that a batch of the site's data trains it."""

import math

import torch

from fedstride.common.errors import FedstrideError, users_code
from fedstride.common.job.schema import Recipe
from fedstride.common.site import Site
from fedstride.common.training.batches import Batches
from fedstride.common.training.devices import use_device, why_unusable
from fedstride.common.training.loading import build, find_task
from fedstride.common.training.weights import Weights, move
from fedstride.worker.training.step import training_loss
from fedstride.worker.training.task_session import Host, allow_lone_examples


class TrainingChecks:
    """Each check returns what it found, or raises. `data` needs `task` and `device` first."""

    def __init__(self, host: Host, recipe: Recipe) -> None:
        self._host, self._recipe = host, recipe
        self._model = torch.nn.Module()
        self.moving_bytes = self.frozen_bytes = 0

    def task(self) -> str:
        task_class = find_task(self._host.task, self._host.folder)
        self._task, self._model = build(task_class, self._recipe)
        manifest = Weights(self._model).manifest
        self.moving_bytes, self.frozen_bytes = manifest.moving.size, manifest.frozen.size
        count = sum(parameter.numel() for parameter in self._model.parameters())
        return f"{task_class.__name__} builds a model of {count:,} parameters"

    def device(self) -> str:
        choice = use_device(self._host.device, self._host.threads)
        self._device = device = choice.open(self._model)
        if device.type == "cpu" and (unused := choice.candidates()):
            problem = why_unusable(torch.device(unused[0])) or "it lacks a dtype of the model's"
            raise FedstrideError(
                f"{unused[0]} cannot be used ({problem}); ask IT for a driver that suits PyTorch "
                f"{torch.__version__}, or pass --device cpu"
            )
        move(self._model, device)
        if device.type == "cuda":
            free = torch.cuda.mem_get_info(device)[0] / 1e9
            return f"{device} ({torch.cuda.get_device_name(device)}) works, with {free:.1f} GB free"
        return f"training runs on {device}"

    @users_code()
    def data(self, site: Site, rounds: int) -> str:
        if site.data and not site.data.exists():
            raise FedstrideError(
                f"{site.data} does not exist; correct --data, or ask IT to mount it for this user"
            )
        task, model, local = self._task, self._model, self._recipe.local
        allow_lone_examples(model)
        train = Batches(task.train_data(site), local.batch_size, self._device, shuffle=True)
        test = task.test_data(site)
        tests = 0 if test is None else Batches(test, local.batch_size, self._device).examples
        if not train.examples or (first := next(train.counted(), None)) is None:
            raise FedstrideError("the task finds no batch of training data here; check --data")
        task.begin_round(model, 1, rounds)
        loss = training_loss(task, local, self._device)(model.train(), first[0])
        loss.backward()
        if not math.isfinite(value := loss.item()):
            raise FedstrideError(f"a batch's loss is {value}; look for missing or infinite values")
        return (
            f"{train.examples:,} training and {tests:,} test examples; a batch gives a loss of "
            f"{value:.4g}, and its gradients"
        )
