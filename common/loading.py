"""Finds a user's class by its name, `file.py:Class` or `package.module:Class`."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType

from fedstride.common.algorithm import Algorithm
from fedstride.common.errors import FedstrideError, SharedError, users_code
from fedstride.common.job.schema import BUILT_IN, AlgorithmSettings, split_name


def import_algorithm(name: str, folder: Path) -> None:
    if name not in BUILT_IN and not name.startswith(":"):
        find_class(name, folder, Algorithm)


def algorithm_factory(
    settings: AlgorithmSettings, halves: Mapping[str, Callable[..., Algorithm]]
) -> Callable[[], Algorithm]:
    """What builds the job's algorithm: this side's built-in half, if any, or the user's class.

    A user's class is looked up among those imported, so that a job cannot make a site run code.
    """
    arguments = settings.arguments()
    if settings.name in BUILT_IN:
        half = halves.get(settings.name, Algorithm)
        taken = arguments.keys() & inspect.signature(half).parameters.keys()
        return partial(half, **{key: arguments[key] for key in taken})
    name = settings.name.rpartition(":")[2]
    for found in reversed(list(_descendants(Algorithm))):
        # It may share its name with a built-in half, which must never stand in for it.
        if found.__name__ == name and not found.__module__.startswith("fedstride."):
            check_arguments(found, arguments, "[algorithm] keys")
            return partial(found, **arguments)
    raise SharedError(
        f"The job uses the algorithm {name}, which this worker has not loaded. Pass "
        f"--algorithm FILE:{name}, or import it in the task's file."
    )


def find_class[Kind](name: str, folder: Path, kind: type[Kind]) -> type[Kind]:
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


def _descendants[Kind](parent: type[Kind]) -> Iterator[type[Kind]]:
    for child in parent.__subclasses__():
        yield child
        yield from _descendants(child)


def check_arguments(kind: type, arguments: Mapping[str, object], what: str) -> None:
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
