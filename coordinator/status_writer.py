"""Says where a running job stands, in status.json and in the log."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from fedstride.common.errors import describe
from fedstride.common.logs import log
from fedstride.common.storage import files
from fedstride.coordinator.loop import Loop, in_thread
from fedstride.coordinator.membership.site_table import Entry
from fedstride.coordinator.rounds.roster import Progress
from fedstride.coordinator.rounds.scheduler import TICK, Scheduler
from fedstride.coordinator.run.run import Run
from fedstride.coordinator.status import State, Status, WorkerStatus, listed_state, run_fields

LONG_WAIT = 2.0  # seconds before a wait is worth a log line
_SITES_A_SECOND = 2500  # that reports describe, so that they come less often with many sites

type Watch = Callable[[Status], None]


async def drive_and_report(loop: Loop, watch: Watch, start: Awaitable[None] | None = None) -> None:
    """`start` takes calls. It comes second, so that a resumed round is open before any is asked."""
    writer, driving = StatusWriter(loop, watch), asyncio.create_task(loop.drive())
    if start:
        await start
    reporting = asyncio.create_task(writer.report_forever())
    await asyncio.wait([driving])
    reporting.cancel()
    await asyncio.wait([reporting])
    with suppress(OSError):  # the failure may be of this very disk
        failure = driving.exception()
        await writer.report(describe(failure) if failure else "")
    driving.result()


class StatusWriter:
    def __init__(self, loop: Loop, watch: Callable[[Status], None]) -> None:
        self._loop, self._watch = loop, watch
        self._written: Status | None = None
        self._wait = "", 0.0
        self._logged = ""
        self._stalls: dict[str, Progress] = {}
        """The last that was logged for each worker."""
        self._shown: dict[str, tuple[object, WorkerStatus]] = {}
        """What each worker's last status was made from, and that status. Most do not change."""

    async def report_forever(self) -> None:
        try:
            while True:
                self._log_long_wait()
                await self.report()
                await asyncio.sleep(max(TICK, len(self._loop.entries()) / _SITES_A_SECOND))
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
        status.workers = [self._worker(entry) for entry in self._loop.entries()]
        if status.error or end is not None:
            status.state = "failed" if status.error else "done"
        return status

    def _worker(self, entry: Entry) -> WorkerStatus:
        run = self._loop.run
        state = _activity(run.scheduler, entry.name) if entry.key else listed_state(entry)
        roster, now = run.scheduler.roster, run.scheduler.now
        member, failure = run.state.members.sites.get(entry.name), roster.failures.get(entry.name)
        progress = roster.progress.get(entry.name) if state in ("training", "evaluating") else None
        facts = state, failure, progress, member and (member.examples, member.anchor)
        if not progress and (last := self._shown.get(entry.name)) and last[0] == facts:
            return last[1]
        worker = WorkerStatus.of(entry.name, state, member)
        self._shown[entry.name] = facts, worker
        if failure:
            worker.failure, worker.traceback = failure
        if progress:
            worker.step, worker.batches = progress.step, progress.batches
            worker.stalled = int(progress.stalled(now, roster.lease))
            if worker.stalled and self._stalls.get(entry.name) != progress:
                self._stalls[entry.name] = progress
                text = "%s is alive, but has been at step %d for %d s; its data loader may hang"
                log.warning(text, entry.name, progress.step, worker.stalled)
        return worker


def snapshot(run: Run, state: State, error: str = "") -> Status:
    """All of a status but its workers."""
    fields = run_fields(run.state) | {"early_end": run.early_end, "latest": run.selection.latest}
    return Status(state=state, error=error, **fields)


def _activity(scheduler: Scheduler, name: str) -> str:
    roster, round_, now = scheduler.roster, scheduler.round, scheduler.now
    if name in roster.dismissed and name not in roster.declined:
        return "finished"
    if name in roster.declined:
        return f"failed: {roster.declined[name]}"
    if round_ and name in round_.rejected:
        return f"rejected: {round_.rejected[name]}"
    if absence := roster.absence(name, now):
        return absence
    if name not in roster.connected:
        return "disconnected"
    if name in roster.waiting:
        return roster.waiting[name]
    if name not in roster.members:
        return "loading its task"
    if round_ and round_.wants(name):
        return round_.excuse(name, now) or ("training" if round_.trains else "evaluating")
    if scheduler.sum and scheduler.sum.wants(name):
        return "summing securely"
    return "delivered" if round_ and name in round_.accepted else "idle"
