"""Commands that look at a run and change nothing."""

from pathlib import Path

import click

from fedstride.cli import options


@click.command()
@options.state
@options.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@options.option("--watch", is_flag=True, help="Show each change, until the run is done or fails.")
def status(state: Path, as_json: bool, watch: bool) -> None:
    """Show the round, each worker, and what the round waits for."""
    from fedstride.coordinator.layout import CoordinatorState
    from fedstride.coordinator.status import read_status
    from fedstride.display import print_status
    from fedstride.monitor.terminal import follow

    if watch:
        follow(CoordinatorState(state), as_json=as_json)
    elif as_json:
        click.echo(read_status(CoordinatorState(state)).model_dump_json())
    else:
        print_status(read_status(CoordinatorState(state)))


COMMANDS = [status]
