"""Commands that look at a run and change nothing."""

import gc
from pathlib import Path

import click

from fedstride.cli import options
from fedstride.common.logs import log


@click.command()
@options.state
@options.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@options.option("--watch", is_flag=True, help="Show each change, until the run is done or fails.")
def status(state: Path, as_json: bool, watch: bool) -> None:
    """Show the round, each worker, and what the round waits for."""
    from fedstride.coordinator.folder import CoordinatorFolder
    from fedstride.coordinator.status import read_status
    from fedstride.monitor.display import follow, print_status

    if watch:
        follow(CoordinatorFolder(state), as_json=as_json)
    elif as_json:
        click.echo(read_status(CoordinatorFolder(state)).model_dump_json())
    else:
        print_status(read_status(CoordinatorFolder(state)))


@click.command()
@click.argument("folders", metavar="DIR...", type=options.PATH, nargs=-1, required=True)
@options.option("--out", type=options.FILE, metavar="FILE", required=True, help="Where to write.")
@options.option("--metric", metavar="NAME", help="Lead with it.  [default: accuracy, or else loss]")
def report(folders: tuple[Path, ...], out: Path, metric: str | None) -> None:
    """Write one HTML page about the runs in these state folders."""
    from fedstride.report.page import write_report

    gc.disable()  # reading makes millions of objects and no cycles; this saves up to a third
    write_report(folders, out, metric)
    log.info("the report is %s", out)


COMMANDS = [status, report]
