"""Commands of a coordinator that stays up: serve, submit, jobs and cancel."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedstride.cli import options, serving
from fedstride.common.logs import log
from fedstride.common.transport.address import Address

if TYPE_CHECKING:
    from fedstride.coordinator.folder import CoordinatorFolder
    from fedstride.coordinator.status_writer import Watch


@click.command()
@options.coordinator_state
@serving.host_options
@options.device
@options.threads
@options.tensorboard
@options.mlflow
@options.prometheus
def serve(
    state: CoordinatorFolder,
    tensorboard: bool,
    mlflow: str | None,
    prometheus: Address | None,
    **given: Any,
) -> None:
    """Stay up, and run the jobs that are submitted."""
    from fedstride.coordinator.server import serve_queue
    from fedstride.coordinator.standing.queue import Queue
    from fedstride.monitor.mlflow_process import exporting
    from fedstride.monitor.prometheus import QueueFigures
    from fedstride.monitor.prometheus import serving as serving_figures
    from fedstride.monitor.watching import Monitors, watching

    host, figures = serving.host_of(state, **given), QueueFigures(Queue.create(state))

    @contextmanager
    def monitors(run: CoordinatorFolder) -> Iterator[Watch]:
        with (
            exporting(run, mlflow) if mlflow else nullcontext() as export,
            figures.of_job(run.path.name) if prometheus else nullcontext() as own,
            watching(run, Monitors(tensorboard, own, export, is_live=False)) as watch,
        ):
            yield watch

    with serving_figures(prometheus, figures) if prometheus else nullcontext():
        serve_queue(state, host, monitors)


@click.command()
@click.argument("job_file", metavar="JOB", type=options.PATH)
@options.coordinator_state
@options.option("--name", required=True, help="Its results go to runs/NAME in the state folder.")
@options.settings
@click.option(
    "--sweep",
    metavar="KEY=A,B,...",
    multiple=True,
    help="Submit a job for each value, as in local.lr=0.01,0.1. Repeat it for every combination.",
)
@options.option("--resume", is_flag=True, help="Go on with the run of a job that is over.")
@options.option("--wait", is_flag=True, help="Wait for the end, and exit with the job's status.")
def submit(
    job_file: Path,
    state: CoordinatorFolder,
    name: str,
    settings: tuple[str, ...],
    sweep: tuple[str, ...],
    resume: bool,
    wait: bool,
) -> None:
    """Queue a job, with a snapshot of its folder."""
    from fedstride.common.job.reading import build_job, parse_setting
    from fedstride.common.job.sweep import parse_sweep, variants
    from fedstride.coordinator.standing import submission, waiting

    given, changes = list(map(parse_setting, settings)), variants(name, parse_sweep(sweep))
    jobs = {each: build_job(job_file, [*given, *own]) for each, own in changes.items()}
    submission.submit(jobs, job_file.parent, state, resume=resume)
    for each in jobs:
        log.info("%s is queued; its results will be in %s", each, state.run_folder(each).path)
    if wait:
        waiting.wait_for(jobs, state)


@click.command()
@options.coordinator_state
@options.option("--json", "as_json", is_flag=True, help="Print one JSON list.")
def jobs(state: CoordinatorFolder, as_json: bool) -> None:
    """List the submitted jobs."""
    from fedstride.coordinator.status import read_jobs
    from fedstride.monitor.watching import print_jobs

    found = read_jobs(state)
    if as_json:
        click.echo(json.dumps([job.model_dump(mode="json") for job in found]))
    else:
        print_jobs(found)


@click.command()
@click.argument("name")
@options.coordinator_state
def cancel(name: str, state: CoordinatorFolder) -> None:
    """End a job that is queued or running. Its finished rounds are kept."""
    from fedstride.coordinator.standing.queue import Queue

    Queue.of(state).cancel(name)
    log.info("%s is cancelled", name)


COMMANDS = [serve, submit, jobs, cancel]
