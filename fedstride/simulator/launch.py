"""Puts a simulation together, and runs it to the end."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fedstride.common.errors import describe, users_code
from fedstride.common.job.schema import Job
from fedstride.common.loading import import_algorithm
from fedstride.common.logs import log
from fedstride.common.storage import files
from fedstride.common.training.devices import DeviceChoice
from fedstride.common.training.loading import find_task
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.rounds.scheduler import TICK
from fedstride.coordinator.run.executor import Executor
from fedstride.coordinator.status import State, Status
from fedstride.coordinator.status_writer import snapshot
from fedstride.launch import processes
from fedstride.simulator.pool import InlinePool, Pool, ProcessPool
from fedstride.simulator.simulation import Simulation
from fedstride.simulator.site_runner import RunnerConfig
from fedstride.worker.algorithms import imported_algorithm


@dataclass(frozen=True)
class Resources:
    """What the user chooses, as against the job."""

    device: str = "auto"
    threads: int | None = None
    processes: int | None = None
    ray: str | None = None


def simulate_job(
    job: Job,
    folder: Path,
    path: Path,
    resources: Resources,
    watching: AbstractContextManager[Callable[[Status], None]],
) -> None:
    """Run to the end. `watching` is entered after the runners start, so it may start threads."""
    with open_simulation(job, folder, path, resources) as simulation, watching as watch:
        state, due = CoordinatorFolder(path), 0.0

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
def open_simulation(
    job: Job, folder: Path, path: Path, resources: Resources
) -> Iterator[Simulation]:
    job.require_task("simulate")
    state, data = CoordinatorFolder(path), job.workers.data_paths(folder)
    state.create()
    with state.locked():
        state.claim(simulated=True)
        threads = resources.threads or processes.threads_each(job.workers)
        config = RunnerConfig(job.task, job.algorithm.name, folder, resources.device, threads)
        with _open_pool(config, path, job.workers.chosen, resources) as pool:
            anchored = _is_anchored(job, folder)
            executor = Executor(
                job, folder, state, resources.device, threads, keeps_anchors=anchored
            )
            yield Simulation(executor, pool, data)


@users_code()
def _is_anchored(job: Job, folder: Path) -> bool:
    find_task(job.task, folder)  # whose file may be what imports the algorithm
    import_algorithm(job.algorithm.name, folder)
    return imported_algorithm(job.algorithm)().anchored


@contextmanager
def _open_pool(
    config: RunnerConfig, state: Path, at_once: int, resources: Resources
) -> Iterator[Pool]:
    most = min(at_once, resources.processes or at_once)
    size = most
    if most > 1 and not (resources.processes or resources.ray):  # one runner for each GPU
        gpus = processes.usable_gpus(DeviceChoice(config.device.lower()))
        size = min(most, gpus or max(1, processes.cores() // config.threads))
    if resources.ray:
        from fedstride.simulator.ray_pool import RayPool

        with RayPool(config, state, resources.ray, most) as pool:
            yield pool
    elif size == 1:
        yield InlinePool(config)
    else:
        with processes.ending_children():
            yield ProcessPool(config, size)
