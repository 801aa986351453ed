"""Commands that train: run, simulate and coordinator."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any

import click

from fedstride.cli import options, serving
from fedstride.common.logs import log
from fedstride.launch import Launch


def _training(train: Callable[..., None]) -> click.Command:
    """Makes a command of `train`, with the arguments that run, simulate and coordinator share."""

    @click.command()
    @click.argument("job_file", metavar="JOB", type=options.PATH)
    @options.settings
    @options.coordinator_state
    @options.device
    @options.threads
    @options.tensorboard
    @options.mlflow
    @options.prometheus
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
@options.option(
    "--step-seconds",
    type=options.Seconds(),
    metavar="A,B,...",
    help="Run on a virtual clock, on which a step takes so long at each site.",
)
@options.option(
    "--round-trip",
    type=click.FloatRange(0, 1e6),
    default=0,
    help="The seconds on that clock that each assignment takes beside its steps.",
)
def simulate(
    launch: Launch,
    processes: int | None,
    ray: str | None,
    step_seconds: list[float] | None,
    round_trip: float,
) -> None:
    """Run a job with no network, for many sites. The result is that of `run`."""
    from fedstride.simulator.clock import Speeds
    from fedstride.simulator.simulation import simulate_job

    simulate_job(launch, processes, ray, Speeds(step_seconds or (), round_trip))


@_training
@serving.host_options
def coordinator(launch: Launch, **given: Any) -> None:
    """Serve one job to the workers that you invite, or resume it."""
    from fedstride.coordinator.server import serve
    from fedstride.monitor.watching import watching

    job, folder, state, device, threads, monitors = launch
    host = serving.host_of(state, device=device, threads=threads, **given)
    with watching(state, monitors) as watch:
        serve(job, folder, state, host, watch)


COMMANDS = [run, simulate, coordinator]
