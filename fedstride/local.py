"""`fedstride run`: a coordinator and its workers as processes on this host, over mutual TLS."""

import importlib
import logging
import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from fedstride.common import shutdown
from fedstride.common.address import Address
from fedstride.common.credentials import Credential
from fedstride.common.errors import FedstrideError, Halted
from fedstride.common.job import Job
from fedstride.common.logs import log, start_logging
from fedstride.coordinator import federation, server
from fedstride.coordinator.layout import CoordinatorState
from fedstride.coordinator.status import Status
from fedstride.display import live_progress
from fedstride.outcome import reporting_errors
from fedstride.worker import client
from fedstride.worker.layout import WorkerState

# Forking spares each process the seconds that importing torch takes. It is safe because this
# process never starts gRPC, CUDA or torch's threads; macOS's own libraries rule it out there.
if sys.platform == "linux":
    _PROCESSES = multiprocessing.get_context("fork")
else:
    _PROCESSES = multiprocessing.get_context("spawn")


def run_locally(
    job: Job, folder: Path, path: Path, device: str, threads: int | None, *, quiet: bool = False
) -> None:
    count, state = job.workers.count, CoordinatorState(path)
    data = [folder / Path(each).expanduser() for each in job.workers.data or []]
    for each in data:
        if not each.exists():
            raise FedstrideError(f"workers.data names {each}, which does not exist.")
    if (path / "workers" / f"site-{count}").exists():
        raise FedstrideError(
            f"The run in {path} has more than workers.count = {count} sites, and would wait for "
            "them. Use another --state folder for a new run."
        )
    threads = threads or max(1, _cores() // (job.workers.per_round or count))
    importlib.import_module("torch._dynamo")  # which every optimiser imports on first use
    serving, notify = _PROCESSES.Pipe(duplex=False)
    host = server.Host(Address("127.0.0.1", 0), device=device, threads=threads)
    try:
        level = logging.WARNING if quiet else logging.INFO
        coordinator = _start("", level, partial(_coordinate, job, folder, state, host, notify))
        workers = []
        if serving in wait([serving, coordinator.sentinel]):
            known = federation.whereabouts(state)
            assert known
            address = Address.parse(known.advertised)
            for index in range(count):
                site = client.Host(
                    job.task, folder, data[index] if data else None, address, device, index, threads
                )
                name = f"site-{index}"
                own = WorkerState(path / "workers" / name)
                # Invited here, in order, since that order gives each site its index.
                line = "" if own.identity.exists() else federation.invite(state, name, address, 24)
                workers.append(_start(name, logging.WARNING, partial(_work, own, line, site)))
        _supervise(coordinator, workers)
    finally:
        if not shutdown.stopping.is_set():
            shutdown.end_children(patience=2.5)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _start(name: str, level: int, body: Callable[[], None]) -> BaseProcess:
    process = _PROCESSES.Process(
        target=_child, args=(name, level, body), name=name or "coordinator"
    )
    process.start()
    return process


def _child(name: str, level: int, body: Callable[[], None]) -> None:
    start_logging(name, level)
    shutdown.exit_on_signals(with_parent=True)
    shutdown.on_signal(partial(log.setLevel, logging.ERROR))
    with reporting_errors(name):
        body()


def _coordinate(
    job: Job, folder: Path, state: CoordinatorState, host: server.Host, notify: Connection
) -> None:
    with live_progress() as show:

        def watch(status: Status) -> None:
            if not notify.closed:
                notify.send_bytes(b"")
                notify.close()
            show(status)

        server.serve(job, folder, state, host, watch)


def _work(state: WorkerState, invitation: str, host: client.Host) -> None:
    with suppress(Halted):  # the coordinator says why
        client.work(state, partial(Credential.from_invitation, invitation), host)


def _supervise(coordinator: BaseProcess, workers: list[BaseProcess]) -> None:
    """Returns when the coordinator is done, and ends the run at the first failure."""
    running = {process.sentinel: process for process in (coordinator, *workers)}
    while coordinator.sentinel in running:
        # With a timeout: the DataLoader processes of a killed worker hold its sentinel open.
        wait(list(running), timeout=1)
        for process in [each for each in running.values() if not each.is_alive()]:
            del running[process.sentinel]
            if process.exitcode == 1:  # it has said why
                raise SystemExit(1)
            if process.exitcode:
                raise FedstrideError(
                    f"{process.name} was killed (status {process.exitcode}). The same command "
                    "goes on from the last finished round."
                )
