"""`fedstride run`: a coordinator and its workers as processes on this host, over mutual TLS."""

import logging
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from fedstride.common.errors import FedstrideError, Halted
from fedstride.common.storage import files
from fedstride.common.transport.address import Address
from fedstride.common.transport.credentials import Credential
from fedstride.coordinator import server
from fedstride.coordinator.membership import invitations
from fedstride.coordinator.status import Status
from fedstride.launch import Launch, processes
from fedstride.monitor.watching import watching
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.main import Membership, work
from fedstride.worker.privacy.policy import SitePolicy
from fedstride.worker.tasks import Offer, SiteTasks
from fedstride.worker.training.task_session import Host


def run_locally(launch: Launch, *, quiet: bool = False) -> None:
    job, folder, state, device, threads, _ = launch
    job.require_task("run")
    count, path = job.workers.count, state.path
    data = job.workers.data_paths(folder)
    if (path / "workers" / f"site-{count}").exists():
        raise FedstrideError(
            f"The run in {path} has more than workers.count = {count} sites, and would wait for "
            "them. Use another --state folder for a new run."
        )
    threads = threads or processes.threads_each(job.workers)
    serving, notify = processes.CONTEXT.Pipe(duplex=False)
    host = server.Host(Address("127.0.0.1", 0), device=device, threads=threads)
    with processes.ending_children():
        level = logging.WARNING if quiet else logging.INFO
        coordinator = processes.start("", level, partial(_coordinate, launch, host, notify))
        workers, policy = {}, SitePolicy(allows_cross_site=True)  # one user holds every site
        if serving in wait([serving, coordinator.sentinel]):
            known = invitations.recorded_address(state)
            assert known
            address = Address.parse(known.advertised)
            for index, name in enumerate(job.workers.names()):
                own = WorkerFolder(path / "workers" / f"site-{index}")
                # Invited here, in order, since that order gives each site its index.
                line = "" if own.identity.exists() else invitations.invite(state, name, address, 24)
                site = Membership(own, partial(Credential.from_invitation, line), address, policy)
                site_host = Host(job.task, folder, device, threads, job.algorithm.name, index)
                body = partial(_work, site, site_host, data[index] if data else None)
                workers[own] = processes.start(name, logging.WARNING, body)
        _wait_for_end(coordinator, [*workers.values()])
        for own, worker in workers.items():  # the coordinator waits only a lease for Task.save
            while worker.is_alive() and files.draft_of(own.saved).exists():
                worker.join(0.1)


def _coordinate(launch: Launch, host: server.Host, notify: Connection) -> None:
    with watching(launch.state, launch.monitors) as show:

        def watch(status: Status) -> None:
            if not notify.closed:
                notify.send_bytes(b"")
                notify.close()
            show(status)

        server.serve(launch.job, launch.folder, launch.state, host, watch)


def _work(membership: Membership, host: Host, data: Path | None) -> None:
    with suppress(Halted):  # the coordinator says why
        work(membership, SiteTasks([Offer(host, data)]))


def _wait_for_end(coordinator: BaseProcess, workers: list[BaseProcess]) -> None:
    """Returns when the coordinator is done, and ends the run at the first failure."""
    running = {process.sentinel: process for process in (coordinator, *workers)}
    while coordinator.sentinel in running:
        # With a timeout: the DataLoader processes of a killed worker hold its sentinel open.
        wait(list(running), timeout=1)
        for process in [each for each in running.values() if not each.is_alive()]:
            del running[process.sentinel]
            if process.exitcode:
                processes.follow_failure(process)
