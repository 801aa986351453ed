"""The process that is the site's worker: a lone script, or rank 0."""

from collections.abc import Callable, Generator
from contextlib import suppress
from typing import NamedTuple

from fedstride.common.address import Address
from fedstride.common.credentials import Credential
from fedstride.common.errors import SharedError
from fedstride.joining import final
from fedstride.joining.follower import Followers
from fedstride.joining.ranks import Ranks
from fedstride.joining.relay import Relay
from fedstride.joining.round import Round
from fedstride.joining.script import Script
from fedstride.worker.client import open_worker
from fedstride.worker.discretion import Demands
from fedstride.worker.layout import WorkerState
from fedstride.worker.stride import Unstable


class Membership(NamedTuple):
    state: WorkerState
    invitation: Callable[[], Credential | None]
    coordinator: Address | None
    demands: Demands


class _Left(SharedError):
    """By a break or an exception. A generator is not told which."""


def lead(script: Script, ranks: Ranks, membership: Membership) -> Generator[Round, None, None]:
    relay, followers, holds_final = Relay(script.model), Followers(ranks), False
    with suppress(_Left), open_worker(*membership, relay.engage) as worker, relay.running(worker):
        for errand in relay.errands():
            followers.brief(errand)
            holds_final = final.note(membership.state, errand)
            try:
                relay.answer((yield from script.play(errand, ranks)))
            except Unstable as refusal:  # the worker tells the coordinator, and raises it again
                relay.answer(refusal)
            except GeneratorExit:
                raise _Left("its script left the loop") from None
        if not holds_final:
            final.restore(membership.state, script.model)
        followers.dismiss(script.model)
