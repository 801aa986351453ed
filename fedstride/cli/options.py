"""Options that several commands share."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from fedstride.common.address import Address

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


job = click.argument("job_file", metavar="JOB", type=PATH)
state = option("--state", type=PATH, metavar="DIR", required=True, help="The state folder.")
settings = option(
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
