"""Finds a task's class, builds the task and its model, and seeds what they draw from."""

import random
from pathlib import Path

import numpy as np
import torch

from fedstride.common.analysis.questions import Findings
from fedstride.common.errors import FedstrideError, users_code
from fedstride.common.job.schema import Recipe
from fedstride.common.loading import check_arguments, find_class
from fedstride.common.seeds import derive
from fedstride.common.training.built_in import give_findings
from fedstride.common.training.devices import accelerators
from fedstride.common.training.task import Task


def find_task(name: str, folder: Path) -> type[Task]:
    task_class = find_class(name, folder, Task)  # type: ignore[type-abstract]
    if missing := sorted(task_class.__abstractmethods__):
        raise FedstrideError(f"{name} must define {' and '.join(missing)}.")
    return task_class


@users_code()
def make_task(task_class: type[Task], recipe: Recipe, findings: bytes = b"") -> Task:
    check_arguments(task_class, recipe.options, "[options]")
    seed_everything(recipe.seed, "model")
    task = task_class(**recipe.options)
    if findings:
        give_findings(task, Findings.unpack(findings))
    return task


def build(
    task_class: type[Task], recipe: Recipe, findings: bytes = b""
) -> tuple[Task, torch.nn.Module]:
    """The task and its model, the same on every host."""
    return (task := make_task(task_class, recipe, findings)), make_model(task)


@users_code()
def make_model(task: Task) -> torch.nn.Module:
    model = task.model()
    if not isinstance(model, torch.nn.Module):
        raise FedstrideError(
            f"{type(task).__name__}.model() must return a torch.nn.Module, "
            f"not {type(model).__name__}."
        )
    return model


def seed_everything(seed: int, *purpose: int | str) -> None:
    derived = derive(seed, *purpose)
    random.seed(derived)
    np.random.seed(derived % 2**32)
    # torch.manual_seed spends a millisecond on devices that are not there.
    (torch.manual_seed if accelerators() else torch.default_generator.manual_seed)(derived)
