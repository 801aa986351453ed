"""Drives a run from an event loop: hands it the clock and the news, and does as it says."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from fedstride.coordinator.membership.sites import Sites
from fedstride.coordinator.rounds.round import Wait
from fedstride.coordinator.rounds.scheduler import TICK, Scheduler
from fedstride.coordinator.rpc.auth import Auth
from fedstride.coordinator.run.actions import Notify, Withdraw
from fedstride.coordinator.run.executor import Executor

Result = TypeVar("Result")


class Loop:
    def __init__(self, executor: Executor, sites: Sites) -> None:
        self.executor, self.run = executor, executor.run
        self.sites, self.auth = sites, Auth(sites, self.fail)
        self.streams: dict[str, asyncio.Event] = {}
        """For each connected worker, set when its directive may have changed."""
        self.waiting = ""
        self._news = asyncio.Event()
        self._failure: Exception | None = None

    @property
    def scheduler(self) -> Scheduler:
        """The run's, with its clock brought up to date."""
        self.run.scheduler.tick(time.monotonic())
        return self.run.scheduler

    async def drive(self) -> None:
        self._review()
        ticking = asyncio.create_task(self._tick_forever())
        try:
            outcome = None
            while action := self.run.advance(time.monotonic(), outcome):
                outcome, self.waiting = None, action.reason if isinstance(action, Wait) else ""
                match action:
                    case Wait():
                        await self._await_news()
                    case Notify(names):
                        self._notify(names)
                    case Withdraw(names):
                        self._notify(names)
                        if transfers := self.auth.end_transfers(names, "the round has closed"):
                            await asyncio.wait(transfers)  # so that none still writes to the spool
                    case _:
                        outcome = await in_thread(self.executor.perform, action)
        finally:
            ticking.cancel()

    def wake(self) -> None:
        self._news.set()

    def fail(self, error: Exception) -> None:
        self._failure = error
        self.wake()

    async def _await_news(self) -> None:
        if not self._failure:
            self._news.clear()
            await self._news.wait()
        if self._failure:
            raise self._failure

    def _notify(self, names: Iterable[str]) -> None:
        members = self.run.scheduler.roster.members
        for name in names:
            if name in members:
                self.auth.refill(members[name])
            if name in self.streams:
                self.streams[name].set()

    async def _tick_forever(self) -> None:
        try:
            while True:
                await asyncio.sleep(TICK)
                self._review()
        except Exception as error:
            self.fail(error)

    def _review(self) -> None:
        """Take in what no message announces: invitations, revocations, and the passing of time."""
        self.sites.refresh()
        self.auth.end_revoked()
        scheduler = self.scheduler
        scheduler.roster.invited = [each.name for each in self.sites.entries if not each.revoked]
        for entry in self.sites.entries:
            if entry.key is None:
                scheduler.revoke(entry.name)
        # Others may be queueing behind them.
        self.auth.end_transfers(scheduler.lapsed(), "its lease ran out")
        self.wake()


async def in_thread(function: Callable[..., Result], *arguments: Any) -> Result:
    """Run blocking work on a thread. Unlike in `asyncio.to_thread`, it never outlives the call."""
    work = asyncio.get_running_loop().run_in_executor(None, function, *arguments)
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        while not work.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([work])
        work.exception()  # no longer anyone's concern
        raise
