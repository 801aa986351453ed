"""Drives a run from an event loop, and says where it stands in status.json and in the log."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from fedstride.common.logs import log
from fedstride.common.storage import files
from fedstride.coordinator.membership.sites import Entry, Sites
from fedstride.coordinator.rounds.round import Wait
from fedstride.coordinator.rounds.scheduler import TICK, Scheduler
from fedstride.coordinator.rpc.auth import Auth
from fedstride.coordinator.run.actions import Notify, Withdraw
from fedstride.coordinator.run.executor import Executor
from fedstride.coordinator.run.run import Run
from fedstride.coordinator.status import State, Status, WorkerStatus, listed_state, run_fields

LONG_WAIT = 2.0  # seconds before a wait is worth a log line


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


async def in_thread[Result](function: Callable[..., Result], *arguments: Any) -> Result:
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


class StatusWriter:
    def __init__(self, loop: Loop, watch: Callable[[Status], None]) -> None:
        self._loop, self._watch = loop, watch
        self._written: Status | None = None
        self._wait = "", 0.0
        self._logged = ""

    async def report_forever(self) -> None:
        try:
            while True:
                self._log_long_wait()
                await self.report()
                await asyncio.sleep(TICK)
        except Exception as error:
            self._loop.fail(error)

    async def report(self, error: str = "") -> None:
        status = self._snapshot(error)
        if status != self._written:
            self._watch(status)
            path = self._loop.executor.store.folder.status
            await in_thread(lambda: files.write_record(path, status, durable=False))
            self._written = status

    def _log_long_wait(self) -> None:
        reason, now = self._loop.waiting, time.monotonic()
        if reason != self._wait[0]:
            self._wait = reason, now
        elif reason and reason != self._logged and now - self._wait[1] >= LONG_WAIT:
            log.info("%s", reason)
            self._logged = reason

    def _snapshot(self, error: str) -> Status:
        run, end = self._loop.run, self._loop.scheduler.end
        status = snapshot(run, "running" if run.scheduler.round else "waiting")
        status.waiting_for, status.error = self._loop.waiting, error or (end.failure if end else "")
        status.workers = [self._worker(entry) for entry in self._loop.sites.entries]
        if status.error or end is not None:
            status.state = "failed" if status.error else "done"
        return status

    def _worker(self, entry: Entry) -> WorkerStatus:
        run = self._loop.run
        state = _activity(run.scheduler, entry.name) if entry.key else listed_state(entry)
        return WorkerStatus.of(entry.name, state, run.state.members.sites.get(entry.name))


def snapshot(run: Run, state: State, error: str = "") -> Status:
    """All of a status but its workers."""
    fields = run_fields(run.state) | {"early_end": run.early_end, "latest": run.selection.latest}
    return Status(state=state, error=error, **fields)


def _activity(scheduler: Scheduler, name: str) -> str:
    roster, round_, now = scheduler.roster, scheduler.round, scheduler.now
    if name in roster.dismissed:
        return "finished"
    if round_ and name in round_.rejected:
        return f"rejected: {round_.rejected[name]}"
    if absence := roster.absence(name, now):
        return absence
    if name not in roster.connected:
        return "disconnected"
    if name not in roster.members:
        return "loading its task"
    if round_ and round_.wants(name):
        return round_.excuse(name, now) or ("training" if round_.trains else "evaluating")
    if scheduler.sum and scheduler.sum.wants(name):
        return "summing securely"
    return "delivered" if round_ and name in round_.accepted else "idle"
