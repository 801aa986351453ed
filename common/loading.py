"""Finds a task by its name, `file.py:Class` or `package.module:Class`."""

import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType

import torch

from fedstride.common.errors import FedstrideError, users_code
from fedstride.common.job import Recipe, split_task_name
from fedstride.common.randomness import seed_everything
from fedstride.common.task import Task


def find_task(name: str, folder: Path) -> type[Task]:
    source, class_name = split_task_name(name)
    with users_code():
        module = _import_file(folder / source) if source.endswith(".py") else _import_module(source)
    tasks = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Task) and value is not Task
    }
    if class_name not in tasks:
        raise FedstrideError(
            f"{source} has no subclass of fedstride.Task named {class_name}. "
            f"It has: {', '.join(tasks) or 'none'}."
        )
    if missing := sorted(tasks[class_name].__abstractmethods__):
        raise FedstrideError(f"{name} must define {' and '.join(missing)}.")
    return tasks[class_name]


@users_code()
def build(task_class: type[Task], recipe: Recipe) -> tuple[Task, torch.nn.Module]:
    """The task and its model, the same on every host."""
    try:
        inspect.signature(task_class).bind(**recipe.options)
    except TypeError as error:
        accepted = ", ".join(inspect.signature(task_class).parameters) or "none"
        raise FedstrideError(
            f"The job's [options] do not fit {task_class.__name__}: {error}. "
            f"It accepts: {accepted}."
        ) from None
    seed_everything(recipe.seed, "model")
    task = task_class(**recipe.options)
    model = task.model()
    if not isinstance(model, torch.nn.Module):
        raise FedstrideError(
            f"{task_class.__name__}.model() must return a torch.nn.Module, "
            f"not {type(model).__name__}."
        )
    return task, model


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise FedstrideError(
            f"No module named {name} is installed. To name a file, end it with .py."
        ) from None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise FedstrideError(f"The task file {path} does not exist.")
    path = path.resolve()
    # As for a script, the modules beside it import, in DataLoader processes too.
    sys.path.insert(0, str(path.parent))
    name = path.stem.replace(".", "_")
    if name in sys.modules or name in sys.stdlib_module_names:
        name = f"fedstride_task_{name}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
