"""Puts a worker together, and runs it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedstride.common import allocator, shutdown
from fedstride.common.errors import FedstrideError, Halted, SharedError
from fedstride.common.loading import import_algorithm
from fedstride.common.site import Site
from fedstride.common.training.devices import use_device
from fedstride.common.training.loading import find_task
from fedstride.common.transport.address import Address
from fedstride.common.transport.credentials import Credential
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.loop import Worker
from fedstride.worker.privacy.policy import NO_POLICY, SitePolicy
from fedstride.worker.rpc.identity import Identity
from fedstride.worker.rpc.link import Link
from fedstride.worker.rpc.transfers import Transfers
from fedstride.worker.storage.store import GlobalStore
from fedstride.worker.training.session import Session
from fedstride.worker.training.task_session import TaskSession


@dataclass(frozen=True)
class Host:
    """What the site's owner chooses. The coordinator has no say in any of it."""

    task: str
    folder: Path
    """Where a relative task file is."""
    data: Path | None = None
    coordinator: Address | None = None
    device: str = "auto"
    turn: int = 0
    threads: int | None = None
    stay: bool = False
    algorithm: str | None = None
    """Where a user's own algorithm is."""
    policy: SitePolicy = NO_POLICY


def work(state: WorkerFolder, invitation: Callable[[], Credential | None], host: Host) -> None:
    if host.data and not host.data.exists():
        raise FedstrideError(f"The data {host.data} does not exist.")
    allocator.reuse_freed_buffers()
    device = use_device(host.device, host.threads, host.turn)
    task_class = find_task(host.task, host.folder)
    if host.algorithm:
        import_algorithm(host.algorithm, host.folder)

    def open_session(run_info: pb.RunInfo) -> Session:
        session, site = TaskSession(run_info, task_class, device), run_info.site
        session.take_site(Site(site.name, host.data, site.index, site.count))
        return session

    with open_worker(state, invitation, host.coordinator, host.policy, open_session) as worker:
        shutdown.on_signal(partial(worker.link.close, "it was stopped"))
        worker.serve(stay=host.stay)


@contextmanager
def open_worker(
    state: WorkerFolder,
    invitation: Callable[[], Credential | None],
    coordinator: Address | None,
    policy: SitePolicy,
    open_session: Callable[[pb.RunInfo], Session],
) -> Iterator[Worker]:
    """Enrol and start to connect. It changes nothing in the process, so a script can host it."""
    state.create()
    with state.locked():
        identity = Identity(state, invitation, coordinator)
        transfers, link = Transfers(identity, GlobalStore(state.globals)), Link(identity)
        try:
            yield Worker(state, link, transfers, open_session, policy)
        except BaseException as error:
            link.close(_shareable(error))
            raise
        link.close()


def _shareable(error: BaseException) -> str:
    """What the coordinator is told. An error's text may quote the site's data or paths."""
    if isinstance(error, Halted):
        return ""
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return os.strerror(error.errno)
    return str(error) if isinstance(error, SharedError) else type(error).__name__
