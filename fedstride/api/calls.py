"""What users call. The training happens in a fresh interpreter, and its result is read back."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import click

from fedstride.api import carried
from fedstride.api.process import FOLDER, Call, execute
from fedstride.api.result import Result, read_result
from fedstride.cli import train
from fedstride.common.errors import FedstrideError
from fedstride.common.job.reading import build_job, nested
from fedstride.common.training.task import Task

Location: TypeAlias = str | os.PathLike[str]


def run(job: Location | type[Task], state: Location, *, quiet: bool = False, **keys: Any) -> Result:
    """Train with a coordinator and its workers on this host. Returns the model and its history.

    `job` is a job file or a Task class. A run that is in the `state` folder already is continued.
    `keys` are the job's, as in `rounds=10, workers={"count": 4}`, and the command's options, as in
    `device="cpu"`. A failure raises `fedstride.FedstrideError`.
    """
    return _call(train.run, job, _path(state), quiet, keys)


def simulate(
    job: Location | type[Task], state: Location, *, quiet: bool = False, **keys: Any
) -> Result:
    """As `run`, with the same result, but with no network and for many sites."""
    return _call(train.simulate, job, _path(state), quiet, keys)


def _call(
    command: click.Command, source: object, state: Path, quiet: bool, given: dict[str, Any]
) -> Result:
    if FOLDER in os.environ:
        raise FedstrideError(
            f"The task's file calls fedstride.{command.name} whenever it is imported. Put that "
            'call under `if __name__ == "__main__":`.'
        )
    path, options = _job_file(source), _take_options(command, state, given)
    classes: dict[str, type] = {}
    keys = given if path else given | {"task": source}
    if not isinstance(keys.get("algorithm", {}), Mapping):
        keys["algorithm"] = {"name": keys["algorithm"]}
    job = build_job(path, [nested(key, _plain(key, keys[key], classes)) for key in keys])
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


def _path(location: Location) -> Path:
    return Path(location).expanduser().absolute()


def _job_file(source: object) -> Path | None:
    if isinstance(source, type) and issubclass(source, Task):
        return None
    if not isinstance(source, (str, os.PathLike)):
        raise FedstrideError(
            f"The job must be a file or a subclass of fedstride.Task, not {source!r:.80}. "
            "A task's own arguments go in options={...}."
        )
    if not (path := _path(source)).is_file():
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


def _plain(key: str, value: Any, classes: dict[str, type]) -> Any:
    """The value as a job holds it: a class becomes a name, and a path becomes absolute."""
    if key in ("task", "algorithm.name") and isinstance(value, type):
        classes[value.__name__] = value
        return f"{carried.__name__}:{value.__name__}"
    match value.tolist() if hasattr(value, "tolist") else value:  # numpy's and torch's numbers
        case str() | os.PathLike() as text:
            is_file = key in ("task", "algorithm.name") and ".py:" in str(text)
            return os.fspath(_path(text) if is_file or key == "workers.data[]" else text)
        case bool() | int() | float() as number:
            return number
        case list() | tuple() as items:
            return [_plain(f"{key}[]", each, classes) for each in items]
        case Mapping() if all(isinstance(name, str) for name in value):
            return {name: _plain(f"{key}.{name}", each, classes) for name, each in value.items()}
    raise FedstrideError(
        f"{key.removesuffix('[]')} cannot hold {value!r:.60}. A job holds text, numbers, True or "
        "False, and lists and dicts of them, with text for keys. Leave a key out for its default."
    )
