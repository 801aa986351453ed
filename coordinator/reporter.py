"""Tells people where the run stands: status.json, the log, and whoever watches."""

import asyncio
import time
from collections.abc import Callable

from fedstride.common import files
from fedstride.common.logs import log
from fedstride.coordinator.conductor import Conductor
from fedstride.coordinator.sites import Entry
from fedstride.coordinator.status import Status, WorkerStatus, position, standing
from fedstride.coordinator.threads import in_thread

TICK = 0.25  # seconds; also how late a lease, deadline or revocation may take effect
LONG_WAIT = 2.0  # seconds before a wait is worth a log line


class Reporter:
    def __init__(self, conductor: Conductor, watch: Callable[[Status], None]) -> None:
        self._conductor, self._watch = conductor, watch
        self._written: Status | None = None
        self._wait = "", 0.0
        self._logged = ""

    async def tick_forever(self) -> None:
        try:
            while True:
                self._conductor.review()
                self._log_long_wait()
                await self.report()
                await asyncio.sleep(TICK)
        except Exception as error:
            self._conductor.hall.fail(error)

    async def report(self, error: str = "") -> None:
        status = self._snapshot(error)
        if status != self._written:
            self._watch(status)
            path = self._conductor.run.store.state.status
            await in_thread(lambda: files.write_record(path, status, durable=False))
            self._written = status

    def _log_long_wait(self) -> None:
        reason, now = self._conductor.hall.waiting, time.monotonic()
        if reason != self._wait[0]:
            self._wait = reason, now
        elif reason and reason != self._logged and now - self._wait[1] >= LONG_WAIT:
            log.info("%s", reason)
            self._logged = reason

    def _snapshot(self, error: str) -> Status:
        conductor, now = self._conductor, time.monotonic()
        status = Status(
            state="running" if conductor.round else "waiting",
            waiting_for=conductor.hall.waiting,
            error=error or (conductor.hall.end.failure if conductor.hall.end else ""),
            workers=[self._worker(entry, now) for entry in conductor.hall.sites.entries],
            early_end=conductor.run.early_end,
            latest=conductor.run.latest,
            **position(conductor.run.progress),
        )
        if status.error or conductor.hall.end is not None:
            status.state = "failed" if status.error else "done"
        return status

    def _worker(self, entry: Entry, now: float) -> WorkerStatus:
        member = self._conductor.run.progress.members.get(entry.name)
        return WorkerStatus(
            name=entry.name,
            state=self._activity(entry.name, now) if entry.key else standing(entry),
            examples=member.examples if member else None,
            last_counted=member.anchor.round if member and member.anchor else None,
        )

    def _activity(self, name: str, now: float) -> str:
        conductor, round_ = self._conductor, self._conductor.round
        if name in conductor.hall.dismissed:
            return "finished"
        if round_ and name in round_.rejected:
            return f"rejected: {round_.rejected[name]}"
        if absence := conductor.hall.roster.absence(name, now):
            return absence
        if name not in conductor.hall.attendees:
            return "disconnected"
        if name not in conductor.hall.roster.members:
            return "loading its task"
        if round_ and round_.wants(name):
            return round_.excuse(name, now) or ("training" if round_.trains else "evaluating")
        if conductor.sum and conductor.sum.wants(name):
            return "summing securely"
        return "delivered" if round_ and name in round_.accepted else "idle"
