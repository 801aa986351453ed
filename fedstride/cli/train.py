"""Commands that train: run, simulate, coordinator and worker."""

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
@options.job
@options.state
@options.settings
@options.device
@options.threads
@options.tensorboard
@options.prometheus
def run(
    job_file: Path,
    state: Path,
    settings: tuple[str, ...],
    device: str,
    threads: int | None,
    tensorboard: bool,
    prometheus: Address | None,
) -> None:
    """Run a job's coordinator and workers on this host."""
    from fedstride.common.job_file import read_job
    from fedstride.local import run_locally
    from fedstride.monitor.watching import Monitors

    job, monitors = read_job(job_file, settings), Monitors(tensorboard, prometheus)
    run_locally(job, job_file.parent, state, device, threads, monitors=monitors)


@click.command()
@options.job
@options.state
@options.settings
@options.device
@options.threads
@options.option(
    "--processes",
    type=click.IntRange(1),
    help="How many sites train at once.  [default: enough for every core]",
)
@options.option("--ray", metavar="ADDRESS", help="Train on this Ray cluster, as in auto.")
@options.tensorboard
@options.prometheus
def simulate(
    job_file: Path,
    state: Path,
    settings: tuple[str, ...],
    device: str,
    threads: int | None,
    processes: int | None,
    ray: str | None,
    tensorboard: bool,
    prometheus: Address | None,
) -> None:
    """Run a job with no network, for many sites. The result is that of `run`."""
    from fedstride.common.job_file import read_job
    from fedstride.coordinator.layout import CoordinatorState
    from fedstride.monitor.watching import Monitors, watching
    from fedstride.simulator.launch import Means, simulate_job

    job, means = read_job(job_file, settings), Means(device, threads, processes, ray)
    watched = watching(CoordinatorState(state), Monitors(tensorboard, prometheus))
    simulate_job(job, job_file.parent, state, means, watched)


@click.command()
@options.job
@options.state
@options.address("--listen", required=True, help="Where to bind, as in 0.0.0.0:7600 or [::]:7600.")
@options.address(
    "--advertise", help="Where workers connect.  [default: --listen, or this host's name]"
)
@options.address("--health", help="Serve the gRPC health check here, in plain text.")
@options.option(
    "--sites-from",
    type=options.PATH,
    metavar="DIR",
    help="Take over the enrolled workers of the run in this state folder.",
)
@options.option(
    "--authority-cert",
    type=options.PATH,
    metavar="FILE",
    help="Your own CA certificate, then its issuers up to the root (PEM).",
)
@options.option("--authority-key", type=options.PATH, metavar="FILE", help="Its key (PEM).")
@options.settings
@options.device
@options.threads
@options.tensorboard
@options.prometheus
def coordinator(
    job_file: Path,
    state: Path,
    listen: Address,
    advertise: Address | None,
    health: Address | None,
    sites_from: Path | None,
    authority_cert: Path | None,
    authority_key: Path | None,
    settings: tuple[str, ...],
    device: str,
    threads: int | None,
    tensorboard: bool,
    prometheus: Address | None,
) -> None:
    """Serve a job, or resume it."""
    from fedstride.common.job_file import read_job
    from fedstride.coordinator.authority import Authority
    from fedstride.coordinator.federation import adopt_sites
    from fedstride.coordinator.layout import CoordinatorState
    from fedstride.coordinator.server import Host, serve
    from fedstride.monitor.watching import Monitors, watching

    job, authority = read_job(job_file, settings), None
    if authority_cert and authority_key:
        authority = Authority.from_files(authority_cert, authority_key)
    elif authority_cert or authority_key:
        raise FedstrideError("--authority-cert and --authority-key go together.")
    if sites_from:
        adopt_sites(CoordinatorState(state), CoordinatorState(sites_from))
    host = Host(listen, advertise, health, authority, device, threads)
    with watching(CoordinatorState(state), Monitors(tensorboard, prometheus)) as watch:
        serve(job, job_file.parent, CoordinatorState(state), host, watch)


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
    stay: bool,
    device: str,
    threads: int | None,
) -> None:
    """Join a federation, or rejoin it."""
    from fedstride.worker.client import Host, work
    from fedstride.worker.layout import WorkerState

    host = Host(
        task, Path(), data, coordinator, device, threads=threads, stay=stay, algorithm=algorithm
    )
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


COMMANDS = [run, simulate, coordinator, worker]
