"""Shows a run on a terminal, and passes it on to TensorBoard, MLflow and Prometheus.

Names and reasons are shown as text, never as markup.
"""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from fedstride.common import shutdown
from fedstride.common.errors import FedstrideError, describe
from fedstride.common.logs import listing, log, plain
from fedstride.common.transport.address import Address
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run.metrics import HistoryReader, Line
from fedstride.coordinator.status import JobStatus, Status, WorkerStatus, read_status

if TYPE_CHECKING:
    from fedstride.monitor.prometheus import Figures

_LIVE_WORKERS = 12
_INTERVAL = 0.5  # seconds between looks, under `status --watch`


class Monitors(NamedTuple):
    tensorboard: bool = False
    prometheus: Address | Figures | None = None
    """Where to serve the run's figures, or those that are served already."""
    mlflow: Callable[[Status], None] | None = None
    """What `mlflow_process.exporting` yields."""
    is_live: bool = True
    """Whether a terminal gets a live display, which only one run at a time can have."""


@contextmanager
def watching(state: CoordinatorFolder, monitors: Monitors) -> Iterator[Callable[[Status], None]]:
    """Yields the callback, for the process that holds the state folder and has opened the run.

    Every start goes through metrics.jsonl from its first line, so neither a crash nor a rollback
    can leave a monitor with a round too few or too many.
    """
    new_lines = HistoryReader(state.metrics, Line, skips_damage=True)
    with ExitStack() as stack:
        live = [stack.enter_context(live_progress())] if monitors.is_live else []
        of_status = [_until_it_fails("the live display", show) for show in live]
        if os.isatty(2):
            stack.callback(_discard_closed_stderr)
        of_rounds: list[Callable[[Line], None]] = []
        if monitors.tensorboard:
            from fedstride.monitor.tensorboard import Events

            of_rounds.append(_until_it_fails("TensorBoard", Events(state).add))
        if monitors.mlflow:
            of_status.append(_until_it_fails("MLflow", monitors.mlflow))
        if figures := monitors.prometheus:
            from fedstride.monitor.prometheus import Figures, serving

            if isinstance(figures, Address):
                address, figures = figures, Figures()
                stack.enter_context(serving(address, figures))
            of_status.append(figures.show)
            of_rounds.append(_until_it_fails("Prometheus", figures.add))

        def catch_up(_: Status) -> None:
            for line in new_lines if of_rounds else ():
                for add in of_rounds:
                    add(line)

        of_status.insert(0, _until_it_fails("the monitors' figures", catch_up))

        def watch(status: Status) -> None:
            for show in of_status:
                show(status)

        yield watch


def _until_it_fails[Value](name: str, monitor: Callable[[Value], None]) -> Callable[[Value], None]:
    """A monitor that fails is named once, and is not called again."""
    has_failed = False

    def guarded(value: Value) -> None:
        nonlocal has_failed
        try:
            if not has_failed:
                monitor(value)
        except Exception as error:
            has_failed = True
            log.warning("the run goes on without %s: %s", name, describe(error))

    return guarded


def _discard_closed_stderr() -> None:
    """Discards stderr if its terminal has closed, so that no last write fails a finished run."""
    if not os.isatty(2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def print_status(status: Status) -> None:
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    kept = ", ".join(map(str, status.checkpoints))
    for line in (
        _headline(status),
        *_details(status),
        f"checkpoints of rounds {kept}; the best is {status.best}" * bool(kept),
        status.error,
        status.stale_model,
    ):
        if line:
            console.print(Text(plain(line)), soft_wrap=True)
    if status.workers:
        console.print(_table(status.workers))
    lines = status.traceback.splitlines()
    for worker in status.workers:
        if worker.traceback or (worker.failure and worker.failure not in worker.state):
            lines += [
                f"{worker.name} last left with: {worker.failure}",
                *worker.traceback.splitlines(),
            ]
    for line in lines:
        console.print(Text(plain(line)), soft_wrap=True)


def print_jobs(jobs: list[JobStatus]) -> None:
    table = Table("job", "submitted (UTC)", "sites", "state", "", box=None, pad_edge=False)
    for job in jobs:
        sites, submitted = listing(job.sites or ["all"], most=3), f"{job.submitted:%Y-%m-%d %H:%M}"
        cells = job.name, submitted, sites, job.progress(), job.error or job.waiting_for
        table.add_row(*(Text(plain(cell)) for cell in cells))
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    console.print(table if jobs else "No job has been submitted.")


@contextmanager
def live_progress(*, stderr: bool = True) -> Iterator[Callable[[Status], None]]:
    """Yields what draws a status under the log lines. It draws only on a terminal."""
    if not (sys.stderr if stderr else sys.stdout).isatty():
        yield lambda status: None
        return
    console = Console(stderr=stderr, highlight=False)
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        shutdown.on_signal(live.stop)
        yield lambda status: live.update(_panel(status), refresh=True)


def _headline(status: Status) -> str:
    if status.jobs is not None:
        running = sum(job.state == "running" for job in status.jobs)
        return f"{status.state}: jobs running {running}, queued {len(status.jobs) - running}"
    absent = status.never_counted if status.state == "done" else []
    state = status.state + f", but without any update of {listing(absent)}" * bool(absent)
    return f"{state}: {status.round} of {status.rounds or '?'} rounds finished"


def _details(status: Status) -> list[str]:
    latest = [f"round {status.latest.round}: {status.latest.summary()}"] if status.latest else []
    early_end = [f"stopped early: {status.early_end}"] if status.early_end else []
    running = (job for job in status.jobs or () if job.state == "running")
    jobs = [f"{job.name}: {job.progress()}; {job.waiting_for}".rstrip("; ") for job in running]
    return [*latest, *early_end, *jobs, status.waiting_for]


def _panel(status: Status) -> RenderableType:
    bar = Table.grid(padding=(0, 2))
    bar.add_row(
        Text(f"round {status.round}/{status.rounds or '?'}", "bold"),
        ProgressBar(status.rounds, status.round, width=40),
        status.state,
    )
    hidden = len(status.workers) - _LIVE_WORKERS
    return Group(
        Text(),
        bar if status.jobs is None else Text(_headline(status), "bold"),
        *(Text(plain(line), no_wrap=True, overflow="ellipsis") for line in _details(status)),
        *([_table(status.workers[:_LIVE_WORKERS])] if status.workers else []),
        Text(f"and {hidden} more" * (hidden > 0), "dim"),
    )


def _table(workers: list[WorkerStatus]) -> Table:
    table = Table("worker", "examples", "last counted", "state", box=None, pad_edge=False)
    for worker in workers:
        cells = worker.name, worker.examples, worker.last_counted, _activity(worker)
        table.add_row(*(Text("-" if cell is None else plain(str(cell))) for cell in cells))
    return table


def _activity(worker: WorkerStatus) -> str:
    place = f", step {worker.step}" if worker.step else f", batch {worker.batches}"
    stall = f", where it has been for {worker.stalled} s" * bool(worker.stalled)
    return worker.state + (place + stall) * (worker.batches is not None)


def follow(state: CoordinatorFolder, *, as_json: bool) -> None:
    shutdown.on_signal(partial(log.setLevel, logging.ERROR))  # Ctrl-C here stops no run
    if sys.stdout.isatty() and not as_json:
        with live_progress(stderr=False) as show:
            for status in _changes(state):
                show(status)
        print_status(status)
    else:
        shown = ""
        for status in _changes(state):
            text = plain("; ".join(filter(None, [_headline(status), *_details(status)])))
            if (line := status.model_dump_json() if as_json else text) != shown:
                print(shown := line, flush=True)
    if status.state == "failed":
        raise FedstrideError(f"The run failed: {status.error}")


def _changes(state: CoordinatorFolder) -> Iterator[Status]:
    """Each new status until the run ends. A stopped run may yet be started again."""
    yield (last := read_status(state))
    while last.state not in ("done", "failed"):
        time.sleep(_INTERVAL)
        if (status := read_status(state)) != last:
            yield (last := status)
