"""Commands that train: run, simulate and coordinator."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from pathlib import Path
from typing import Any

import click

from fedstride.cli import options
from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.common.transport.address import Address, Endpoint
from fedstride.launch import Launch


def _tracking_uri(context: click.Context, parameter: click.Parameter, uri: str | None) -> object:
    if uri and re.fullmatch(r"[\w.-]+:\d+/?", uri):  # which would be taken for a folder
        raise click.BadParameter(f"A server needs its scheme, as in http://{uri}.")
    return uri


def _training(train: Callable[..., None]) -> click.Command:
    """Makes a command of `train`, with the arguments that run, simulate and coordinator share."""

    @click.command()
    @click.argument("job_file", metavar="JOB", type=options.PATH)
    @options.settings
    @options.coordinator_state
    @options.device
    @options.threads
    @options.option(
        "--tensorboard", is_flag=True, help="Write TensorBoard events into the state folder."
    )
    @options.option(
        "--mlflow",
        metavar="URI",
        callback=_tracking_uri,
        help="Log the run to this MLflow tracking URI, or local folder.",
    )
    @options.address("--prometheus", help="Serve Prometheus metrics here, over plain HTTP.")
    @wraps(train)
    def command(**keys: Any) -> None:
        from fedstride.common.job.reading import read_job
        from fedstride.coordinator.status import stale_model
        from fedstride.monitor.mlflow_process import exporting
        from fedstride.monitor.watching import Monitors

        take = keys.pop
        path, settings = take("job_file"), take("settings")
        given = click.get_current_context().obj  # by the Python API, in place of a file
        job, folder = given or (read_job(path, settings), path.parent)
        state, uri = take("state"), take("mlflow")
        try:
            # MLflow starts here, since under `run` only this process knows that a worker failed.
            with exporting(state, uri) if uri else nullcontext() as mlflow:
                monitors = Monitors(take("tensorboard"), take("prometheus"), mlflow)
                train(Launch(job, folder, state, take("device"), take("threads"), monitors), **keys)
        except BaseException:  # nobody should take an earlier end's model for this run's result
            if note := stale_model(state):
                log.warning("%s", note)
            raise

    return command


@_training
def run(launch: Launch) -> None:
    """Run a job's coordinator and workers on this host."""
    from fedstride.launch.local import run_locally

    run_locally(launch)


@_training
@options.option(
    "--processes",
    type=click.IntRange(1),
    help="How many sites train at once.  [default: enough for every core]",
)
@options.option("--ray", metavar="ADDRESS", help="Train on this Ray cluster, as in auto.")
def simulate(launch: Launch, processes: int | None, ray: str | None) -> None:
    """Run a job with no network, for many sites. The result is that of `run`."""
    from fedstride.simulator.simulation import simulate_job

    simulate_job(launch, processes, ray)


@_training
@options.address("--listen", required=True, help="Where to bind, as in 0.0.0.0:7600 or [::]:7600.")
@options.endpoint(
    "--advertise", help="Where workers connect.  [default: --listen, or this host's name]"
)
@options.address("--websocket", help="Also accept workers in WebSockets here, behind an ingress.")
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
def coordinator(
    launch: Launch,
    listen: Address,
    advertise: Endpoint | None,
    websocket: Address | None,
    health: Address | None,
    sites_from: Path | None,
    authority_cert: Path | None,
    authority_key: Path | None,
) -> None:
    """Serve a job, or resume it."""
    from fedstride.coordinator.folder import CoordinatorFolder
    from fedstride.coordinator.membership.authority import Authority
    from fedstride.coordinator.membership.invitations import adopt_sites
    from fedstride.coordinator.server import Host, serve
    from fedstride.monitor.watching import watching

    job, folder, state, device, threads, monitors = launch
    authority = None
    if authority_cert and authority_key:
        authority = Authority.from_files(authority_cert, authority_key)
    elif authority_cert or authority_key:
        raise FedstrideError("--authority-cert and --authority-key go together.")
    if sites_from:
        adopt_sites(state, CoordinatorFolder(sites_from))
    host = Host(listen, advertise, health, authority, device, threads, websocket)
    with watching(state, monitors) as watch:
        serve(job, folder, state, host, watch)


COMMANDS = [run, simulate, coordinator]
