"""Options that several commands share."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from fedstride.common.transport.address import Address, Endpoint, parse_endpoint

PATH = click.Path(path_type=Path)
FILE = click.Path(path_type=Path, dir_okay=False)


class Seconds(click.ParamType[list[float]]):
    """A list of times above 0, as text with commas or as Python's numbers."""

    name = "seconds"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> list[float]:
        parts = value if isinstance(value, (list, tuple)) else str(value).split(",")
        return [click.FloatRange(1e-9, 1e6)(each, param, ctx) for each in parts]


def option[Command: Callable[..., Any]](
    flag: str, *names: str, **settings: Any
) -> Callable[[Command], Command]:
    variable = "FEDSTRIDE_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_default=True, **settings)


def address[Command: Callable[..., Any]](
    flag: str, **settings: Any
) -> Callable[[Command], Command]:
    def parse(
        context: click.Context, parameter: click.Parameter, text: str | None
    ) -> Address | None:
        return Address.parse(text) if text else None

    return option(flag, metavar="HOST:PORT", callback=parse, **settings)


def endpoint[Command: Callable[..., Any]](
    flag: str, **settings: Any
) -> Callable[[Command], Command]:
    """An option for where workers connect, which may be a WebSocket's URL."""

    def parse(
        context: click.Context, parameter: click.Parameter, text: str | None
    ) -> Endpoint | None:
        return parse_endpoint(text) if text else None

    return option(flag, metavar="HOST:PORT|URL", callback=parse, **settings)


def _coordinator_folder(context: click.Context, parameter: click.Parameter, path: Path) -> object:
    from fedstride.coordinator.folder import CoordinatorFolder

    return CoordinatorFolder(path)


def _tracking_uri(context: click.Context, parameter: click.Parameter, uri: str | None) -> object:
    if uri and re.fullmatch(r"[\w.-]+:\d+/?", uri):  # which would be taken for a folder
        raise click.BadParameter(f"A server needs its scheme, as in http://{uri}.")
    return uri


_state = partial(
    option, "--state", type=PATH, metavar="DIR", required=True, help="The state folder."
)
state, coordinator_state = _state(), _state(callback=_coordinator_folder)
out = option("--out", type=FILE, metavar="FILE", required=True, help="Where to write.")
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
    "--tensorboard", is_flag=True, help="Write TensorBoard events into the run's folder."
)
mlflow = option(
    "--mlflow",
    metavar="URI",
    callback=_tracking_uri,
    help="Log runs to this MLflow tracking URI, or local folder.",
)
prometheus = address("--prometheus", help="Serve Prometheus metrics here, over plain HTTP.")
json_logs = partial(option, "--json-logs", is_flag=True, help="Log one JSON object a line.")
