"""Puts a worker together, and runs it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from fedstride.common.transport.address import Endpoint
from fedstride.common.transport.credentials import Credential
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.approval import Approvals
from fedstride.worker.asking import approved_choice
from fedstride.worker.audit.log import Audit
from fedstride.worker.failures import report_of
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.loop import Plan, Planner, Worker
from fedstride.worker.privacy.policy import NO_POLICY, SitePolicy
from fedstride.worker.rpc.directives import Directive
from fedstride.worker.rpc.identity import Identity
from fedstride.worker.rpc.link import Link
from fedstride.worker.rpc.transfers import Transfers
from fedstride.worker.storage.store import GlobalStore
from fedstride.worker.tasks import SiteTasks
from fedstride.worker.training.session import Session


class Membership(NamedTuple):
    """How a site reaches its federation, and what its owner requires of it."""

    state: WorkerFolder
    invitation: Callable[[], Credential | None]
    coordinator: Endpoint | None = None
    policy: SitePolicy = NO_POLICY
    asks: bool = False
    """Whether each job waits for the owner's approval."""


def work(membership: Membership, tasks: SiteTasks) -> None:
    """Do one job, in this process."""
    tasks.check(imports=len(tasks.offers) == 1 and not membership.asks)
    membership.state.create()
    with (
        membership.state.locked(),
        connected(membership, task_planner(membership, tasks)) as worker,
    ):
        worker.leave_on_signal()
        worker.serve()


def task_planner(membership: Membership, tasks: SiteTasks) -> Planner:
    def plan(worker: Worker, directive: Directive) -> Plan | None:
        run_info = directive.run_info
        if not membership.asks:
            choice = tasks.choose(run_info)
            return Plan(partial(tasks.open_session, choice, run_info), choice.code)
        approved = approved_choice(
            tasks,
            Approvals(membership.state),
            directive,
            partial(worker.transfers.download, directive=directive),
            lambda why: worker.link.announce(run_info, pb.Heartbeat(waiting=why)),
            membership.policy.shares_tracebacks,
        )
        if not approved:
            return None
        return Plan(partial(tasks.open_session, approved, run_info), *approved[1:])

    return plan


@contextmanager
def open_worker(
    membership: Membership, open_session: Callable[[pb.RunInfo], Session]
) -> Iterator[Worker]:
    """The worker of a script. It changes nothing in the process."""

    def plan(_: Worker, directive: Directive) -> Plan:
        return Plan(partial(open_session, directive.run_info))

    membership.state.create()
    with membership.state.locked(), connected(membership, plan) as worker:
        yield worker


@contextmanager
def connected(membership: Membership, plan: Planner) -> Iterator[Worker]:
    """Enrol and start to connect, for a state folder that is locked."""
    state, invitation, coordinator, policy, asks = membership
    audit, identity = Audit(state), Identity(state, invitation, coordinator)
    store, link = GlobalStore(state), Link(identity, asks=asks)
    transfers = Transfers(identity, store, audit, lambda: link.channel)
    worker = Worker(state, link, transfers, plan, policy)
    try:
        yield worker
    except BaseException as error:
        worker.leave(report_of(error, with_traceback=policy.shares_tracebacks))
        raise
    link.close()
