"""The process that is the site's worker: a lone script, or rank 0."""

from collections.abc import Callable, Generator
from contextlib import suppress
from typing import NamedTuple

from fedstride.common.errors import SharedError
from fedstride.common.transport.address import Address
from fedstride.common.transport.credentials import Credential
from fedstride.joining import final
from fedstride.joining.follower import Followers
from fedstride.joining.ranks import Ranks
from fedstride.joining.round import Round
from fedstride.joining.script import Script
from fedstride.joining.worker_thread import WorkerThread
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.main import open_worker
from fedstride.worker.privacy.policy import SitePolicy
from fedstride.worker.stride import Unstable


class Membership(NamedTuple):
    state: WorkerFolder
    invitation: Callable[[], Credential | None]
    coordinator: Address | None
    policy: SitePolicy


class _Left(SharedError):
    """The script left its loop, by a break or an exception. A generator is not told which."""


def lead(script: Script, ranks: Ranks, membership: Membership) -> Generator[Round, None, None]:
    worker_thread, followers, holds_final = WorkerThread(script.model), Followers(ranks), False
    with (
        suppress(_Left),
        open_worker(*membership, worker_thread.open_session) as worker,
        worker_thread.running(worker),
    ):
        for work in worker_thread.work_items():
            followers.send_work(work)
            holds_final = final.note(membership.state, work)
            try:
                worker_thread.answer((yield from script.run_round(work, ranks)))
            except Unstable as refusal:  # the worker tells the coordinator, and raises it again
                worker_thread.answer(refusal)
            except GeneratorExit:
                raise _Left("its script left the loop") from None
        if not holds_final:
            final.restore(membership.state, script.model)
        followers.dismiss(script.model)
