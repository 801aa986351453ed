"""Options that several commands share."""

from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar

import click

from fedstride.common.transport.address import Address

Command = TypeVar("Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)
FILE = click.Path(path_type=Path, dir_okay=False)


def option(flag: str, *names: str, **settings: Any) -> Callable[[Command], Command]:
    variable = "FEDSTRIDE_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_default=True, **settings)


def address(flag: str, **settings: Any) -> Callable[[Command], Command]:
    def parse(
        context: click.Context, parameter: click.Parameter, text: str | None
    ) -> Address | None:
        return Address.parse(text) if text else None

    return option(flag, metavar="HOST:PORT", callback=parse, **settings)


state = option("--state", type=PATH, metavar="DIR", required=True, help="The state folder.")
settings = click.option(  # FEDSTRIDE_SET is read with the job, so that these add to it
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    help="Override a key of the job, as in local.lr=0.1. Repeatable.",
)
device = option("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps.")
threads = option("--threads", type=click.IntRange(1), help="Cap each process's compute threads.")
tensorboard = option(
    "--tensorboard", is_flag=True, help="Write TensorBoard events into the state folder."
)
prometheus = address("--prometheus", help="Serve Prometheus metrics here, over plain HTTP.")
json_logs = partial(option, "--json-logs", is_flag=True, help="Log one JSON object a line.")


def job(train: Callable[..., None]) -> Callable[..., None]:
    """Adds JOB and --set. `train` is given the job that they make, and its file's folder."""

    @wraps(train)
    def reading(job_file: Path, settings: tuple[str, ...], **others: Any) -> None:
        from fedstride.common.job.reading import read_job

        train(read_job(job_file, settings), job_file.parent, **others)

    return click.argument("job_file", metavar="JOB", type=PATH)(settings(reading))
