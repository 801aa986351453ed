"""Who is connected, what they last said, and waiting for news of them."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from fedstride.common import limits
from fedstride.common.logs import listing, log
from fedstride.coordinator.decisions import Close, Wait
from fedstride.coordinator.gate import Caller, Gate
from fedstride.coordinator.roster import Roster
from fedstride.coordinator.sites import Sites
from fedstride.proto import federation_pb2 as pb

Outcome = TypeVar("Outcome")


class Hall:
    def __init__(self, sites: Sites, roster: Roster, dismissed: Iterable[str]) -> None:
        self.sites, self.roster, self.gate = sites, roster, Gate(sites, self.fail)
        self.attendees: dict[str, asyncio.Event] = {}
        """For each connected worker, set when its directive may have changed."""
        self.end: pb.End | None = None
        self.dismissed = set(dismissed)
        self.waiting = ""
        self._news = asyncio.Event()
        self._failure: Exception | None = None

    async def until(self, decide: Callable[[float], Wait | Outcome]) -> Outcome:
        while not self._failure:
            self._news.clear()
            decision = decide(time.monotonic())
            if not isinstance(decision, Wait):
                self.waiting = ""
                return decision
            self.waiting = decision.reason
            await self._news.wait()
        raise self._failure

    def wake(self) -> None:
        self._news.set()

    def fail(self, error: Exception) -> None:
        self._failure = error
        self.wake()

    def tell(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.roster.members:
                self.gate.refill(self.roster.members[name])
            if name in self.attendees:
                self.attendees[name].set()

    async def call_off(self, late: Iterable[str]) -> None:
        self.tell(late)
        if transfers := self.gate.end_transfers(late, "the round has closed"):
            await asyncio.wait(transfers)  # so that none is still writing to the spool

    def hear(self, caller: Caller, heartbeat: pb.Heartbeat) -> None:
        name, now = caller.name, time.monotonic()
        self.roster.hear(name, now)
        if heartbeat.dismissed and self.end is not None:
            self.dismissed.add(name)
        elif reason := heartbeat.leaving[: limits.REASON_LENGTH]:
            self.roster.leave(name, reason)
            log.warning("%s left: %s", name, reason)
        elif heartbeat.ready and name not in self.roster.members:
            self.roster.join(name, caller.index, now)
            log.info("%s joined", name)
        else:
            return
        self.wake()

    def review(self, awaited: Iterable[str]) -> None:
        """Take in what no message announces: revocations, and the passing of time."""
        self.sites.refresh()
        self.gate.end_revoked()
        for name, index in list(self.roster.members.items()):
            if self.sites.entries[index].key is None:
                self.roster.remove(name)
                log.warning("%s was revoked", name)
        now = time.monotonic()
        gone = [name for name in awaited if self.roster.absence(name, now)]
        self.gate.end_transfers(gone, "its lease ran out")  # others may be queueing behind them
        self.wake()

    async def assemble(self, count: int) -> None:
        def have_joined(now: float) -> Wait | Close:
            if len(joined := self.roster.members) >= count:
                return Close()
            invited = [
                f"{entry.name} ({self.roster.absence(entry.name, now) or 'loading its task'})"
                for entry in self.sites.entries
                if entry.name not in joined and not entry.revoked
            ]
            if (uninvited := count - len(joined) - len(invited)) > 0:
                invited.append(f"{uninvited} not yet invited")
            return Wait(
                f"{len(joined)} of {count} workers have joined; waiting for {listing(invited)}"
            )

        await self.until(have_joined)

    async def dismiss(self, end: pb.End) -> None:
        def all_know(now: float) -> Wait | Close:
            unaware = [
                name
                for name in self.roster.members | self.attendees
                if name not in self.dismissed and not self.roster.absence(name, now)
            ]
            # A worker may be alive, yet stuck in its task.
            if not unaware or now - since > self.roster.lease:
                return Close()
            return Wait(f"the run has ended; waiting to tell {listing(unaware)}")

        self.end, since = end, time.monotonic()
        self.tell(self.attendees)
        await self.until(all_know)
