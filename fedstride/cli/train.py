"""Commands that train: run, simulate and coordinator."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedstride.cli import options
from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.common.transport.address import Address

if TYPE_CHECKING:
    from fedstride.common.job.schema import Job


@click.command()
@options.job
@options.state
@options.device
@options.threads
@options.tensorboard
@options.prometheus
def run(
    job: "Job",
    folder: Path,
    state: Path,
    device: str,
    threads: int | None,
    tensorboard: bool,
    prometheus: Address | None,
) -> None:
    """Run a job's coordinator and workers on this host."""
    from fedstride.launch.local import run_locally
    from fedstride.monitor.watching import Monitors

    monitors = Monitors(tensorboard, prometheus)
    with _noting_a_stale_model(state):
        run_locally(job, folder, state, device, threads, monitors=monitors)


@click.command()
@options.job
@options.state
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
    job: "Job",
    folder: Path,
    state: Path,
    device: str,
    threads: int | None,
    processes: int | None,
    ray: str | None,
    tensorboard: bool,
    prometheus: Address | None,
) -> None:
    """Run a job with no network, for many sites. The result is that of `run`."""
    from fedstride.coordinator.folder import CoordinatorFolder
    from fedstride.monitor.watching import Monitors, watching
    from fedstride.simulator.launch import Resources, simulate_job

    resources = Resources(device, threads, processes, ray)
    watched = watching(CoordinatorFolder(state), Monitors(tensorboard, prometheus))
    with _noting_a_stale_model(state):
        simulate_job(job, folder, state, resources, watched)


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
@options.device
@options.threads
@options.tensorboard
@options.prometheus
def coordinator(
    job: "Job",
    folder: Path,
    state: Path,
    listen: Address,
    advertise: Address | None,
    health: Address | None,
    sites_from: Path | None,
    authority_cert: Path | None,
    authority_key: Path | None,
    device: str,
    threads: int | None,
    tensorboard: bool,
    prometheus: Address | None,
) -> None:
    """Serve a job, or resume it."""
    from fedstride.coordinator.folder import CoordinatorFolder
    from fedstride.coordinator.membership.authority import Authority
    from fedstride.coordinator.membership.invitations import adopt_sites
    from fedstride.coordinator.server import Host, serve
    from fedstride.monitor.watching import Monitors, watching

    authority = None
    if authority_cert and authority_key:
        authority = Authority.from_files(authority_cert, authority_key)
    elif authority_cert or authority_key:
        raise FedstrideError("--authority-cert and --authority-key go together.")
    if sites_from:
        adopt_sites(CoordinatorFolder(state), CoordinatorFolder(sites_from))
    host = Host(listen, advertise, health, authority, device, threads)
    watched = watching(CoordinatorFolder(state), Monitors(tensorboard, prometheus))
    with _noting_a_stale_model(state), watched as watch:
        serve(job, folder, CoordinatorFolder(state), host, watch)


@contextmanager
def _noting_a_stale_model(state: Path) -> Iterator[None]:
    """After a failure, nobody should take an earlier end's model for this run's result."""
    from fedstride.coordinator.folder import CoordinatorFolder
    from fedstride.coordinator.status import stale_model

    try:
        yield
    except BaseException:
        if note := stale_model(CoordinatorFolder(state)):
            log.warning("%s", note)
        raise


COMMANDS = [run, simulate, coordinator]
