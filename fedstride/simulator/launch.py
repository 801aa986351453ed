"""Puts a simulation together, and runs it to the end."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fedstride import processes
from fedstride.common import files
from fedstride.common.devices import DeviceChoice, use_device
from fedstride.common.errors import describe
from fedstride.common.job import Job
from fedstride.common.logs import log
from fedstride.coordinator.executor import Executor
from fedstride.coordinator.layout import CoordinatorState
from fedstride.coordinator.reporter import snapshot
from fedstride.coordinator.scheduler import TICK
from fedstride.coordinator.status import State, Status
from fedstride.simulator.crew import Crew, LocalCrew, Solo
from fedstride.simulator.player import Cast
from fedstride.simulator.simulation import Simulation


@dataclass(frozen=True)
class Means:
    """What the user chooses, as against the job."""

    device: str = "auto"
    threads: int | None = None
    processes: int | None = None
    ray: str | None = None


def simulate_job(
    job: Job,
    folder: Path,
    path: Path,
    means: Means,
    watching: AbstractContextManager[Callable[[Status], None]],
) -> None:
    """`watching` is entered once the players have started, so it may start threads."""
    with open_simulation(job, folder, path, means) as simulation, watching as watch:
        state, due = CoordinatorState(path), 0.0

        def report(stage: State, error: str = "") -> None:
            status = snapshot(simulation.run, stage, error)
            files.write_record(state.status, status, durable=False)
            watch(status)

        report("running")
        try:
            for _ in simulation.rounds():
                if time.monotonic() > due:
                    report("running")
                    due = time.monotonic() + TICK
        except (Exception, SystemExit) as error:
            with suppress(OSError):  # the failure may be of this very disk
                why = "A site failed." if isinstance(error, SystemExit) else describe(error)
                report("failed", why)
            raise
        report("done")
    log.info("done: the model is %s", state.model)


@contextmanager
def open_simulation(job: Job, folder: Path, path: Path, means: Means) -> Iterator[Simulation]:
    job.require_task("simulate")
    state, data = CoordinatorState(path), job.workers.data_paths(folder)
    state.create()
    with state.locked():
        state.claim(simulated=True)
        threads = means.threads or processes.threads_each(job.workers)
        cast = Cast(job.task, job.algorithm.name, folder, means.device, threads)
        with _hire(cast, path, job.workers.chosen, means) as crew:
            executor = Executor(job, folder, state, use_device(means.device, threads))
            yield Simulation(executor, crew, data)


@contextmanager
def _hire(cast: Cast, state: Path, at_once: int, means: Means) -> Iterator[Crew]:
    most = min(at_once, means.processes or at_once)
    size = most
    if most > 1 and not (means.processes or means.ray):  # each player opens a context on its GPU
        gpus = processes.usable_gpus(DeviceChoice(cast.device.lower()))
        size = min(most, gpus or max(1, processes.cores() // cast.threads))
    if means.ray:
        from fedstride.simulator.ray_crew import RayCrew

        with RayCrew(cast, state, means.ray, most) as crew:
            yield crew
    elif size == 1:
        yield Solo(cast)
    else:
        with processes.ending_children():
            yield LocalCrew(cast, size)
