"""Drives one job's run from an event loop."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from fedstride.common import limits
from fedstride.coordinator.connections import Connections
from fedstride.coordinator.membership.site_table import Entry
from fedstride.coordinator.rounds.round import Wait
from fedstride.coordinator.rounds.scheduler import TICK, Scheduler
from fedstride.coordinator.rpc.auth import Caller
from fedstride.coordinator.run.actions import Notify, Withdraw
from fedstride.coordinator.run.executor import Executor

_REST = 20  # times as long as a decision to wait took, before the next
_LONGEST_REST = TICK / limits.SITES  # seconds for each site


class Loop:
    def __init__(self, executor: Executor, connections: Connections, name: str = "") -> None:
        self.executor, self.run, self.name = executor, executor.run, name
        self._connections, self._auth = connections, connections.auth
        sites = self.run.job.workers.sites
        self._indices = {site: index for index, site in enumerate(sites)} if sites else None
        self.waiting = ""
        self._changes: int | None = None
        """Those of the sites, when the two lists below were made."""
        self._invited: list[str] = []
        self._barred: set[str] = set()
        self._news = asyncio.Event()
        self._failure: Exception | None = None

    def includes(self, name: str) -> bool:
        return self._indices is None or name in self._indices

    def index_of(self, caller: Caller) -> int:
        """The site's place in workers.sites, or else in the order of invitation."""
        return self._indices[caller.name] if self._indices else caller.index

    def entries(self) -> list[Entry]:
        return [each for each in self._connections.sites.entries if self.includes(each.name)]

    @property
    def scheduler(self) -> Scheduler:
        """The run's, with its clock brought up to date."""
        self.run.scheduler.tick(time.monotonic())
        return self.run.scheduler

    async def drive(self) -> None:
        await self._drive_stage()
        while self.run.has_next_stage:
            self.executor = await in_thread(self.executor.next_stage)
            self.run = self.executor.run
            self._notify(list(self._connections.streams))  # they end, and a new RunInfo follows
            await self._drive_stage()

    async def _drive_stage(self) -> None:
        self._review()
        ticking = asyncio.create_task(self._tick_forever())
        try:
            outcome, began = None, time.thread_time()
            while action := self.run.advance(time.monotonic(), outcome):
                # With thousands of sites, let the news gather, so that one decision covers much.
                rest = _REST * (time.thread_time() - began) if self.waiting else 0
                outcome, self.waiting = None, action.reason if isinstance(action, Wait) else ""
                match action:
                    case Wait():
                        await self._await_news(min(rest, _LONGEST_REST * len(self._invited)))
                    case Notify(names):
                        self._notify(names)
                    case Withdraw(names):
                        self._notify(names)
                        if transfers := self._auth.end_transfers(names, "the round has closed"):
                            await asyncio.wait(transfers)  # so that none still writes to the spool
                    case _:
                        outcome = await in_thread(self.executor.perform, action)
                began = time.thread_time()
        finally:
            ticking.cancel()

    async def abandon(self, reason: str) -> None:
        """After a failure, tell the workers that the job is over, unless they have been told."""
        self._failure = None
        self.run.abandon(reason)
        with suppress(Exception):
            await self._drive_stage()

    def wake(self) -> None:
        self._news.set()

    def fail(self, error: Exception) -> None:
        self._failure = error
        self.wake()

    async def _await_news(self, rest: float) -> None:
        if not self._failure:
            self._news.clear()
            if rest > TICK / 50:  # a shorter one would save little, and delay a quick round
                await asyncio.sleep(rest)
            await self._news.wait()
        if self._failure:
            raise self._failure

    def _notify(self, names: Iterable[str]) -> None:
        for name in names:
            self._auth.refill(name)
            if stream := self._connections.streams.get(name):
                stream.changed.set()

    async def _tick_forever(self) -> None:
        try:
            while True:
                await asyncio.sleep(TICK)
                self._review()
        except Exception as error:
            self.fail(error)

    def _review(self) -> None:
        """Take in what no message announces: invitations, revocations, and the passing of time."""
        self._connections.review()
        scheduler = self.scheduler
        if self._changes != (sites := self._connections.sites).changes:
            self._changes = sites.changes
            self._invited = [each.name for each in self.entries() if not each.revoked]
            self._barred = {each.name for each in sites.entries if each.key is None}
            self._barred.update(each.name for each in sites.entries if not self.includes(each.name))
        scheduler.roster.invited = self._invited
        for name in sorted(scheduler.roster.members.keys() & self._barred):
            scheduler.revoke(name)
        # Others may be queueing behind them.
        self._auth.end_transfers(scheduler.lapsed(), "its lease ran out")
        self.wake()


async def in_thread[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Run blocking work on a thread. Unlike in `asyncio.to_thread`, it never outlives the call."""
    work = asyncio.get_running_loop().run_in_executor(
        None, copy_context().run, function, *arguments
    )
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        while not work.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([work])
        work.exception()  # no longer anyone's concern
        raise
