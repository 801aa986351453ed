"""Puts a worker together, and runs it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fedstride.common import shutdown
from fedstride.common.errors import FedstrideError, Halted, SharedError
from fedstride.common.site import Site
from fedstride.common.transport.address import Endpoint
from fedstride.common.transport.credentials import Credential
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.audit.log import Audit
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.loop import Worker
from fedstride.worker.privacy.policy import NO_POLICY, SitePolicy
from fedstride.worker.rpc.identity import Identity
from fedstride.worker.rpc.link import Link
from fedstride.worker.rpc.transfers import Transfers
from fedstride.worker.storage.store import GlobalStore
from fedstride.worker.training.session import Session
from fedstride.worker.training.task_session import Host, TaskSession


class Membership(NamedTuple):
    """How a site reaches its federation, and what its owner requires of it."""

    state: WorkerFolder
    invitation: Callable[[], Credential | None]
    coordinator: Endpoint | None = None
    policy: SitePolicy = NO_POLICY


def work(membership: Membership, host: Host, data: Path | None = None, stay: bool = False) -> None:
    if data and not data.exists():
        raise FedstrideError(f"The data {data} does not exist.")
    task_class, device = host.prepare()

    def open_session(run_info: pb.RunInfo) -> Session:
        session, site = TaskSession(run_info, task_class, device), run_info.site
        session.take_site(Site(site.name, data, site.index, site.count))
        return session

    with open_worker(membership, open_session) as worker:
        shutdown.on_signal(partial(worker.link.close, "it was stopped"))
        worker.serve(stay=stay)


@contextmanager
def open_worker(
    membership: Membership, open_session: Callable[[pb.RunInfo], Session]
) -> Iterator[Worker]:
    """Enrol and start to connect. It changes nothing in the process, so a script can host it."""
    state, invitation, coordinator, policy = membership
    state.create()
    with state.locked():
        audit, identity = Audit(state), Identity(state, invitation, coordinator)
        transfers, link = Transfers(identity, GlobalStore(state.globals), audit), Link(identity)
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
