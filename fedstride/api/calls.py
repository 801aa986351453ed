"""What users call. The training happens in a fresh interpreter, and its result is read back."""

import os
import tempfile
from pathlib import Path
from typing import Any, TypeAlias

import click

from fedstride.api import carried
from fedstride.api.keys import Keys
from fedstride.api.result import Result, read_result
from fedstride.api.supervision import execute
from fedstride.cli import train
from fedstride.common.errors import FedstrideError
from fedstride.common.job import Job
from fedstride.common.job_file import read_job
from fedstride.common.task import Task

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
    if carried.FOLDER in os.environ:
        raise FedstrideError(
            f"The task's file calls fedstride.{command.name} whenever it is imported. Put that "
            'call under `if __name__ == "__main__":`.'
        )
    options = _take_options(command, given)
    with tempfile.TemporaryDirectory(prefix="fedstride-") as name:
        scratch = Path(name)
        path, keys = _job_file(source, given, scratch)
        job = _check(path, keys.settings, scratch)
        if keys.classes and "--ray" in options:
            raise FedstrideError(
                f"{' and '.join(keys.classes)} would have to reach Ray as a pickle, which is never "
                "sent over a network. Name it in a job file instead."
            )
        carried.pack(keys.classes, scratch)
        words = [flag if value is True else f"{flag}={value}" for flag, value in options.items()]
        words += [f"--set={setting}" for setting in keys.settings]
        execute([str(command.name), str(path), f"--state={state}", *words], scratch, quiet=quiet)
    return read_result(job, keys.classes, path.parent, state)


def _path(location: Location) -> Path:
    return Path(location).expanduser().absolute()


def _take_options(command: click.Command, given: dict[str, Any]) -> dict[str, object]:
    """Removes the command's own options from among the job's keys."""
    flags = {each.name: each.opts[0] for each in command.params if isinstance(each, click.Option)}
    taken = {flags[name]: given.pop(name) for name in list(given) if name in flags}
    return {flag: each for flag, each in taken.items() if each is not None and each is not False}


def _job_file(source: object, given: dict[str, Any], scratch: Path) -> tuple[Path, Keys]:
    if isinstance(source, (str, os.PathLike)):
        if not (path := _path(source)).is_file():
            raise FedstrideError(f"The job file {path} does not exist.")
        return path, Keys(given)
    if not (isinstance(source, type) and issubclass(source, Task)):
        raise FedstrideError(
            f"The job must be a file or a subclass of fedstride.Task, not {source!r:.80}. "
            "A task's own arguments go in options={...}."
        )
    (empty := scratch / "job.toml").touch()
    return empty, Keys(given | {"task": source})


def _check(path: Path, settings: list[str], scratch: Path) -> Job:
    try:
        return read_job(path, settings)
    except FedstrideError as error:  # which need not name a file that the user never wrote
        raise FedstrideError(str(error).removeprefix(f"{scratch / path.name}: ")) from None
