"""What users call. The training happens in a fresh interpreter, and its result is read back."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
from safetensors.torch import load_file

from fedstride.api import carried
from fedstride.api.process import FOLDER, Call, execute
from fedstride.cli import train
from fedstride.common.errors import FedstrideError
from fedstride.common.job.reading import build_job, nested
from fedstride.common.job.schema import Job, split_name
from fedstride.common.training.loading import build, find_task
from fedstride.common.training.task import Task
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run.metrics import HistoryReader, Line
from fedstride.coordinator.run.store import RunStore
from fedstride.coordinator.status import read_status
from fedstride.worker.training.position import Generators

type Location = str | os.PathLike[str]
_imported: list[str] = []  # the modules that the last call imported from beside its task's file


class Result(NamedTuple):
    model: torch.nn.Module
    """The task's own, in evaluation mode."""
    history: list[dict[str, Any]]
    """The lines of metrics.jsonl, from round 1."""


def run(job: Location | type[Task], state: Location, *, quiet: bool = False, **keys: Any) -> Result:
    """Train with a coordinator and its workers on this host. Returns the model and its history.

    `job` is a job file or a Task class. A run that is in the `state` folder already is continued.
    `keys` are the job's, as in `rounds=10, workers={"count": 4}`, and the command's options, as in
    `device="cpu"`. A failure raises `fedstride.FedstrideError`.
    """
    return _call(train.run, job, absolute(state), quiet, keys)


def simulate(
    job: Location | type[Task], state: Location, *, quiet: bool = False, **keys: Any
) -> Result:
    """As `run`, with the same result, but with no network and for many sites."""
    return _call(train.simulate, job, absolute(state), quiet, keys)


def _call(
    command: click.Command, source: object, state: Path, quiet: bool, given: dict[str, Any]
) -> Result:
    if FOLDER in os.environ:
        raise FedstrideError(
            f"The task's file calls fedstride.{command.name} whenever it is imported. Put that "
            'call under `if __name__ == "__main__":`.'
        )
    path, options = job_file(source), _take_options(command, state, given)
    classes: dict[str, type] = {}

    def carry(kind: type) -> str:
        classes[kind.__name__] = kind
        return f"{carried.__name__}:{kind.__name__}"

    job = build_job(path, job_keys(given if path else given | {"task": source}, carry))
    if classes and options.get("ray"):
        raise FedstrideError(
            f"{' and '.join(classes)} would have to reach Ray as a pickle, which is never "
            "sent over a network. Name it in a job file instead."
        )
    with tempfile.TemporaryDirectory(prefix="fedstride-") as name:
        scratch = Path(name)
        folder = path.parent if path else scratch
        carried.save_classes(classes, scratch)
        execute(Call(str(command.name), job, folder, options), scratch, quiet=quiet)
    return read_result(job, classes, folder, state)


def absolute(location: Location) -> Path:
    return Path(location).expanduser().absolute()


def job_file(source: object) -> Path | None:
    if isinstance(source, type) and issubclass(source, Task):
        return None
    if not isinstance(source, (str, os.PathLike)):
        raise FedstrideError(
            f"The job must be a file or a subclass of fedstride.Task, not {source!r:.80}. "
            "A task's own arguments go in options={...}."
        )
    if not (path := absolute(source)).is_file():
        raise FedstrideError(f"The job file {path} does not exist.")
    return path


def _take_options(command: click.Command, state: Path, given: dict[str, Any]) -> dict[str, Any]:
    """Removes the command's options from `given`. The rest come from the environment."""
    try:
        context = command.make_context(command.name, ["JOB", f"--state={state}"])
        options = context.params
        for option in command.params:
            is_option = option.name in options.keys() - {"job_file", "settings"}
            if is_option and (value := given.pop(option.name, None)) is not None:
                options[option.name] = option.process_value(context, value)
    except click.UsageError as mistake:
        raise FedstrideError(mistake.format_message()) from None
    given.pop("json_logs", None)  # they always are, between the two processes
    return options


def job_keys(keys: Mapping[str, Any], name_of: Callable[[type], str]) -> list[dict[str, Any]]:
    """The changes that these arguments make to a job. `name_of` gives a class its name there."""
    if not isinstance(keys.get("algorithm", {}), Mapping):
        keys = {**keys, "algorithm": {"name": keys["algorithm"]}}
    return [nested(key, _plain(key, value, name_of)) for key, value in keys.items()]


def _plain(key: str, value: Any, name_of: Callable[[type], str]) -> Any:
    """The value as a job holds it: a class becomes a name, and a path becomes absolute."""
    if key in ("task", "algorithm.name") and isinstance(value, type):
        return name_of(value)
    match value.tolist() if hasattr(value, "tolist") else value:  # numpy's and torch's numbers
        case str() | os.PathLike() as text:
            is_file = key == "weights" or (
                key in ("task", "algorithm.name") and ".py:" in str(text)
            )
            return os.fspath(absolute(text) if is_file or key == "workers.data[]" else text)
        case bool() | int() | float() as number:
            return number
        case list() | tuple() as items:
            return [_plain(f"{key}[]", each, name_of) for each in items]
        case Mapping() if all(isinstance(name, str) for name in value):
            return {name: _plain(f"{key}.{name}", each, name_of) for name, each in value.items()}
    raise FedstrideError(
        f"{key.removesuffix('[]')} cannot hold {value!r:.60}. A job holds text, numbers, True or "
        "False, and lists and dicts of them, with text for keys. Leave a key out for its default."
    )


def read_result(job: Job, classes: dict[str, type], folder: Path, path: Path) -> Result:
    """Read a finished run back into the caller's process, and change nothing else there."""
    state = CoordinatorFolder(path)
    if (status := read_status(state)).state != "done":  # as after a task's own sys.exit()
        raise FedstrideError(
            f"The run's process exited after round {status.round} of {job.rounds}, with no error."
        )
    if not state.model.exists():  # the job has only described the data
        return Result(torch.nn.Module(), [])
    run = (store := RunStore(state)).read()
    job = job.model_copy(update={"options": run.job["options"]})  # with the task's defaults
    findings = store.findings(run)
    source, name = split_name(job.task)
    gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    with (
        Generators(0).in_use(),  # since building the model seeds the caller's own
        torch.random.fork_rng(range(gpus)),
        _importing_afresh((folder / source).resolve().parent),
    ):
        task = classes[name] if source == carried.__name__ else find_task(job.task, folder)
        _, model = build(task, job, findings)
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
