"""Commands for a first look: demo and init."""

import shlex
from importlib import resources
from pathlib import Path

import click

from fedstride.cli import options
from fedstride.common.errors import FedstrideError


@click.command()
@options.option(
    "--state",
    type=options.PATH,
    metavar="DIR",
    help="Where the two runs go.  [default: a new folder under ./runs]",
)
@options.settings
@options.device
def demo(state: Path | None, settings: tuple[str, ...], device: str) -> None:
    """Train on bundled digits, stride beside FedAvg."""
    from fedstride.demo import compare

    compare(state, settings, device)


@click.command()
@click.argument("folder", metavar="DIR", type=options.PATH)
def init(folder: Path) -> None:
    """Write a working task and job to edit."""
    names = ("task.py", "job.toml")
    for name in names:
        if (folder / name).exists():
            raise FedstrideError(f"{folder / name} already exists. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_bytes((resources.files("fedstride.template") / name).read_bytes())
    command = ["fedstride", "run", str(folder / "job.toml"), "--state", str(folder / "state")]
    click.echo(f"Wrote {folder / 'task.py'} and {folder / 'job.toml'}. Try them:\n")
    click.echo(f"    {shlex.join(command)}")


COMMANDS = [demo, init]
