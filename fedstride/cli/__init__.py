"""The command line. Commands import what is heavy only when they run."""

import click

from fedstride.cli import administer, start, train
from fedstride.common import shutdown
from fedstride.common.logs import start_logging
from fedstride.outcome import reporting_errors


@click.group(
    commands=[*start.COMMANDS, *train.COMMANDS, *administer.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Each option can also be set in the environment, as in FEDSTRIDE_STATE.",
)
@click.version_option(package_name="fedstride")
def fedstride() -> None:
    """Federated learning for PyTorch. Start with `fedstride demo`."""


def main(arguments: list[str] | None = None) -> None:
    start_logging()
    shutdown.exit_on_signals()
    with reporting_errors():
        fedstride(arguments, prog_name="fedstride")
