"""Finds a task or an algorithm by its name, `file.py:Class` or `package.module:Class`."""

import importlib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import torch

from fedstride.common.algorithm import Algorithm
from fedstride.common.errors import FedstrideError, SharedError, users_code
from fedstride.common.job.schema import BUILT_IN, AlgorithmSettings, Recipe, split_name
from fedstride.common.training.seeding import seed_everything
from fedstride.common.training.task import Task

Kind = TypeVar("Kind")


def find_task(name: str, folder: Path) -> type[Task]:
    task_class = _find(name, folder, Task)  # type: ignore[type-abstract]
    if missing := sorted(task_class.__abstractmethods__):
        raise FedstrideError(f"{name} must define {' and '.join(missing)}.")
    return task_class


def import_algorithm(name: str, folder: Path) -> None:
    if name not in BUILT_IN and not name.startswith(":"):
        _find(name, folder, Algorithm)


def imported_algorithm(settings: AlgorithmSettings) -> Callable[[], Algorithm]:
    """A user's own is looked up among those imported, so that a job cannot make a site run code."""
    if settings.name in BUILT_IN:
        found: type[Algorithm] = pkgutil.resolve_name(BUILT_IN[settings.name].source)
    else:
        name = settings.name.rpartition(":")[2]
        if not (matches := [each for each in _descendants(Algorithm) if each.__name__ == name]):
            raise SharedError(
                f"The job uses the algorithm {name}, which this worker has not loaded. Pass "
                f"--algorithm FILE:{name}, or import it in the task's file."
            )
        # A user's class may share its name with a built-in one.
        found = max(
            reversed(matches), key=lambda each: not each.__module__.startswith("fedstride.")
        )
    _check_arguments(found, settings.arguments(), "[algorithm] keys")
    return partial(found, **settings.arguments())


@users_code()
def build(task_class: type[Task], recipe: Recipe) -> tuple[Task, torch.nn.Module]:
    """The task and its model, the same on every host."""
    _check_arguments(task_class, recipe.options, "[options]")
    seed_everything(recipe.seed, "model")
    task = task_class(**recipe.options)
    model = task.model()
    if not isinstance(model, torch.nn.Module):
        raise FedstrideError(
            f"{task_class.__name__}.model() must return a torch.nn.Module, "
            f"not {type(model).__name__}."
        )
    return task, model


def _find(name: str, folder: Path, kind: type[Kind]) -> type[Kind]:
    source, class_name = split_name(name)
    with users_code():
        module = _import_file(folder / source) if source.endswith(".py") else _import_module(source)
    classes = {
        key: value
        for key, value in inspect.getmembers(module)  # which a module may import on demand
        if isinstance(value, type) and issubclass(value, kind) and value is not kind
    }
    if class_name not in classes:
        raise FedstrideError(
            f"{source} has no subclass of fedstride.{kind.__name__} named {class_name}. "
            f"It has: {', '.join(classes) or 'none'}."
        )
    return classes[class_name]


def _descendants(parent: type[Kind]) -> Iterator[type[Kind]]:
    for child in parent.__subclasses__():
        yield child
        yield from _descendants(child)


def _check_arguments(kind: type, arguments: Mapping[str, object], what: str) -> None:
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError as error:
        accepted = ", ".join(inspect.signature(kind).parameters) or "none"
        raise FedstrideError(
            f"The job's {what} do not fit {kind.__name__}: {error}. It accepts: {accepted}."
        ) from None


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
        raise FedstrideError(f"The file {path} does not exist.")
    path = path.resolve()
    for module in list(sys.modules.values()):  # one file may hold a task and an algorithm
        if getattr(module, "__dict__", {}).get("__file__") == str(path):
            return module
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
