"""Reads a finished run back into the caller's process, and changes nothing else there."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file

from fedstride.api import carried
from fedstride.common.errors import FedstrideError
from fedstride.common.job.schema import Job, split_name
from fedstride.common.training.loading import build, find_task
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run.metrics import HistoryReader, Line
from fedstride.coordinator.status import read_status

_imported: list[str] = []  # the modules that the last call imported from beside its task's file


class Result(NamedTuple):
    model: torch.nn.Module
    """The task's own, in evaluation mode."""
    history: list[dict[str, Any]]
    """The lines of metrics.jsonl, from round 1."""


def read_result(job: Job, classes: dict[str, type], folder: Path, path: Path) -> Result:
    state = CoordinatorFolder(path)
    if (status := read_status(state)).state != "done":  # as after a task's own sys.exit()
        raise FedstrideError(
            f"The run's process exited after round {status.round} of {job.rounds}, with no error."
        )
    source, name = split_name(job.task)
    with _keeping_generators(), _importing_afresh((folder / source).resolve().parent):
        task = classes[name] if source == carried.__name__ else find_task(job.task, folder)
        _, model = build(task, job)
    try:
        model.load_state_dict(load_file(state.model))
    except RuntimeError as error:
        raise FedstrideError(
            f"The run is done, but {state.model} does not fit the model that {name} builds in this "
            f"process. If its file has changed since it was imported, reload it. {error}"
        ) from None
    lines = HistoryReader(state.metrics, Line)
    return Result(model.eval(), [line.model_dump(exclude_unset=True) for line in lines])


@contextmanager
def _keeping_generators() -> Iterator[None]:
    """Restores the caller's random generators, which building the model seeds."""
    python, numpy = random.getstate(), np.random.get_state()
    gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    try:
        with torch.random.fork_rng(range(gpus)):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def _importing_afresh(folder: Path) -> Iterator[None]:
    """Forgets the last call's modules, which may have been edited or belong to another task."""
    while _imported:
        sys.modules.pop(_imported.pop(), None)
    known, search_path = set(sys.modules), list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = search_path
        _imported.extend(name for name in set(sys.modules) - known if _is_beside(name, folder))


def _is_beside(name: str, folder: Path) -> bool:
    """Whether a module or its package is in the folder itself, and not in a venv below it."""
    file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
    package = name.partition(".")[0]
    return package != "fedstride" and (file.parent == folder or folder / package in file.parents)
