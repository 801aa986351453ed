"""A standing coordinator from Python: `serve`, `invite`, `submit`, `jobs` and `cancel`."""

import inspect
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedstride.api.calls import Location, absolute, job_file, job_keys
from fedstride.common.errors import FedstrideError
from fedstride.common.job.reading import build_job
from fedstride.common.job.sweep import variants
from fedstride.common.training.task import Task
from fedstride.common.transport.address import Endpoint, parse_endpoint
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.membership import invitations
from fedstride.coordinator.standing import submission, waiting
from fedstride.coordinator.standing.queue import Queue
from fedstride.coordinator.status import read_jobs, read_status


@contextmanager
def serve(state: Location, listen: str, **options: Any) -> Iterator[str]:
    """Run `fedstride serve` in another process for as long as the block, and give its address.

    `options` are the command's, as in `advertise="hub.example.org:7600"`.
    """
    folder = CoordinatorFolder(absolute(state))
    given = {"state": folder.path, "listen": listen} | options
    flags = [
        f"--{name.replace('_', '-')}" + f"={value}" * (value is not True)
        for name, value in given.items()
        if value is not None and value is not False
    ]
    if folder.in_use():
        raise FedstrideError(f"{folder.path} is in use by another process.")
    with subprocess.Popen([sys.executable, "-Pm", "fedstride", "serve", *flags]) as process:
        try:
            while not (
                folder.jobs.exists() and read_status(folder).state in ("waiting", "running")
            ):
                if process.poll() is not None:
                    raise FedstrideError("The coordinator could not start; its output says why.")
                time.sleep(0.05)
            yield str(_address(folder))
        finally:
            process.terminate()


def invite(name: str, state: Location, *, hours: float = 72) -> str:
    """A single-use invitation for a site. It is a secret until it is used."""
    folder = CoordinatorFolder(absolute(state))
    return invitations.invite(folder, name, _address(folder), hours)


def submit(
    job: Location | type[Task],
    state: Location,
    name: str,
    *,
    sweep: Mapping[str, Sequence[Any]] = {},
    resume: bool = False,
    wait: bool = False,
    **keys: Any,
) -> dict[str, Path]:
    """Queue a job, or one for each combination of the `sweep`. Returns each one's folder by name.

    `job` and `keys` are as for `fedstride.run`. With `wait`, a failure raises FedstrideError.
    """
    path, folder = job_file(job), CoordinatorFolder(absolute(state))
    given = job_keys(keys if path else keys | {"task": job}, _file_of)
    jobs = {
        each: build_job(path, [*given, *(x for change in own for x in job_keys(change, _file_of))])
        for each, own in variants(name, sweep).items()
    }
    submission.submit(jobs, path.parent if path else None, folder, resume=resume)
    if wait:
        waiting.wait_for(jobs, folder)
    return {each: folder.run_folder(each).path for each in jobs}


def jobs(state: Location) -> list[dict[str, Any]]:
    """The submitted jobs, as `fedstride jobs --json` lists them."""
    return [job.model_dump(mode="json") for job in read_jobs(CoordinatorFolder(absolute(state)))]


def cancel(name: str, state: Location) -> None:
    Queue.of(CoordinatorFolder(absolute(state))).cancel(name)


def _address(folder: CoordinatorFolder) -> Endpoint:
    if not (known := invitations.recorded_address(folder)):
        raise FedstrideError(f"No coordinator has started in {folder.path}.")
    return parse_endpoint(known.advertised)


def _file_of(kind: type) -> str:
    """A class's name in a job. The sites must be able to have the same file."""
    if kind.__module__.startswith("fedstride."):
        return f"{kind.__module__}:{kind.__name__}"
    if kind.__module__ == "__main__" or "." in kind.__qualname__:
        raise FedstrideError(
            f"A submitted job is a snapshot of files, so define {kind.__name__} in a file of its "
            "own, and import it from there."
        )
    place = kind.__module__ if "." in kind.__module__ else inspect.getfile(kind)
    return f"{place}:{kind.__name__}"
