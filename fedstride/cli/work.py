"""The command that a site runs."""

import sys
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedstride.cli import options
from fedstride.common.address import Address
from fedstride.common.errors import FedstrideError

if TYPE_CHECKING:
    from fedstride.common.credentials import Credential


@click.command()
@options.option("--task", metavar="FILE:CLASS", required=True, help="The task that this site runs.")
@options.state
@options.option(
    "--invite",
    type=options.PATH,
    metavar="FILE",
    help="The file that holds the invitation, or - for standard input. Needed once.",
)
@options.option("--data", type=options.PATH, help="Given to the task as site.data.")
@options.option("--algorithm", metavar="FILE:CLASS", help="The job's algorithm, if it is your own.")
@options.address("--coordinator", help="Connect here, not to the invitation's address.")
@options.option(
    "--require-secure-aggregation",
    is_flag=True,
    help="Refuse a job that would see this site's update.",
)
@options.option(
    "--require-epsilon",
    type=click.FloatRange(0.01, 1000),
    help="Refuse a job without per-example privacy this strong, and spend no more over all jobs.",
)
@options.option(
    "--require-delta",
    type=click.FloatRange(1e-15, 1, max_open=True),
    default=1e-5,
    help="The delta that goes with --require-epsilon.",
)
@options.option("--stay", is_flag=True, help="When the job ends, wait for the next.")
@options.device
@options.threads
def worker(
    task: str,
    state: Path,
    invite: Path | None,
    data: Path | None,
    algorithm: str | None,
    coordinator: Address | None,
    require_secure_aggregation: bool,
    require_epsilon: float | None,
    require_delta: float,
    stay: bool,
    device: str,
    threads: int | None,
) -> None:
    """Join a federation, or rejoin it."""
    from fedstride.worker.client import Host, work
    from fedstride.worker.discretion import Demands
    from fedstride.worker.layout import WorkerState

    demands = Demands.of(require_secure_aggregation, require_epsilon, require_delta)
    host = Host(task, Path(), data, coordinator, device, 0, threads, stay, algorithm, demands)
    work(WorkerState(state), partial(_read_invitation, invite), host)


def _read_invitation(path: Path | None) -> "Credential | None":
    from fedstride.common.credentials import INVITATION_BYTES, INVITATION_PREFIX, Credential

    if path is None:
        return None
    if INVITATION_PREFIX in str(path) and len(str(path)) > 255:  # and must not be quoted back
        raise FedstrideError(
            "--invite takes a file, not the invitation itself, which other users could read in "
            "the process list. Save it to a file, or pass - and paste it."
        )
    if str(path) == "-":
        return Credential.from_invitation(_standard_input(INVITATION_BYTES))
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return Credential.from_invitation(file.read(INVITATION_BYTES))


@cache
def _standard_input(limit: int) -> str:
    return sys.stdin.readline(limit) if sys.stdin.isatty() else sys.stdin.read(limit)


COMMANDS = [worker]
