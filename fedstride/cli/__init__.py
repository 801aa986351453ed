"""The command line. Commands import what is heavy only when they run."""

import sys

import click

from fedstride.cli import (
    administer,
    approval,
    audit,
    check,
    options,
    standing,
    start,
    train,
    worker,
)
from fedstride.common import logs, shutdown
from fedstride.launch.errors import reporting_errors


@click.group(
    commands=[
        *start.COMMANDS,
        *train.COMMANDS,
        *standing.COMMANDS,
        *administer.COMMANDS,
        *worker.COMMANDS,
        *approval.COMMANDS,
        *audit.COMMANDS,
        *check.COMMANDS,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Each option can also be set in the environment, as in FEDSTRIDE_STATE.",
)
@click.version_option(package_name="fedstride")
def fedstride() -> None:
    """Federated learning for PyTorch. Start with `fedstride demo`."""


for _command in (fedstride, *fedstride.commands.values()):
    options.json_logs(expose_value=False)(_command)


def main(arguments: list[str] | None = None) -> None:
    if _wants_json_logs(sys.argv[1:] if arguments is None else arguments):
        logs.use_json()
    logs.start_logging()
    shutdown.exit_on_signals()
    with reporting_errors():
        try:
            sys.exit(
                fedstride(arguments, prog_name="fedstride", standalone_mode=not logs.is_json())
            )
        except click.UsageError as mistake:
            logs.log.error("%s", mistake.format_message())
            sys.exit(mistake.exit_code)


def _wants_json_logs(arguments: list[str]) -> bool:
    """Reads --json-logs ahead of the other options, since a mistake in those is logged too."""
    probe = options.json_logs()(click.Command(None))
    context = probe.make_context(
        None, [*arguments], resilient_parsing=True, ignore_unknown_options=True
    )
    return bool(context.params["json_logs"])
