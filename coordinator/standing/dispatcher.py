"""Starts each queued job once its sites are free, and records how it ends."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, AsyncExitStack, suppress
from functools import partial

from fedstride.common import logs
from fedstride.common.errors import CodeFailure, FedstrideError, describe
from fedstride.common.logs import log
from fedstride.common.storage import files
from fedstride.coordinator.connections import Connections
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.loop import Loop, in_thread
from fedstride.coordinator.rounds.scheduler import TICK
from fedstride.coordinator.run.delegated_code import DelegatedCode
from fedstride.coordinator.run.executor import Executor
from fedstride.coordinator.run.job_code import JobCode
from fedstride.coordinator.run.job_process import JobProcess
from fedstride.coordinator.standing.queue import Queue, QueuedJob, startable
from fedstride.coordinator.standing.submission import read_submitted
from fedstride.coordinator.status import Status, WorkerStatus
from fedstride.coordinator.status_writer import Watch, drive_and_report

type Watching = Callable[[CoordinatorFolder], AbstractContextManager[Watch]]
"""Opens the monitors of one job's folder."""


class Cancelled(FedstrideError):
    def __init__(self) -> None:
        super().__init__("The job was cancelled.")


class RunningJob:
    def __init__(self, entry: QueuedJob, folder: CoordinatorFolder) -> None:
        self.entry, self._folder = entry, folder
        self._process: DelegatedCode | None = None
        self._loop: Loop | None = None
        self._is_cancelled = False

    def cancel(self) -> None:
        if self._is_cancelled:
            return
        self._is_cancelled = True
        if self._loop:
            self._loop.fail(Cancelled())
        if self._process:  # its code may hang
            self._process.kill()

    async def run(
        self, connections: Connections, device: str, threads: int | None, watching: Watching
    ) -> str:
        """Run it to its end, and return why it failed, if it did."""
        logs.job_name.set(self.entry.name)
        log.info("started")
        try:
            await self._run(connections, device, threads, watching)
        except Exception as error:
            failure = Cancelled() if self._is_cancelled else error
            trace = failure.trace if isinstance(failure, CodeFailure) else ""
            log.warning("%s", describe(failure), extra={"fields": {"traceback": trace}})
            with suppress(OSError):  # the failure may be of this very disk
                await in_thread(self._record_failure, describe(failure), trace)
            return describe(failure)
        log.info("done: %s", self._folder.result())
        return ""

    async def _run(
        self, connections: Connections, device: str, threads: int | None, watching: Watching
    ) -> None:
        folder, name = self._folder, self.entry.name
        async with AsyncExitStack() as stack:

            async def enter[Value](manager: AbstractContextManager[Value]) -> Value:
                value = await in_thread(manager.__enter__)
                stack.push_async_exit(partial(in_thread, manager.__exit__))
                return value

            await enter(folder.locked())
            job = await in_thread(read_submitted, folder)
            code = JobCode(job, folder.snapshot, folder, device, threads)
            start = partial(JobProcess, folder=folder.snapshot, name=name)
            process = self._process = await in_thread(DelegatedCode, code, start)
            stack.push_async_callback(self._close_process, process)
            if self._is_cancelled:
                raise Cancelled
            executor = await in_thread(partial(Executor, folder, process.code, name=name))
            watch = await enter(watching(folder))
            loop = self._loop = Loop(executor, connections, name)
            if self._is_cancelled:
                raise Cancelled
            connections.add(loop)
            stack.callback(connections.remove, loop)
            try:
                await drive_and_report(loop, watch)
            except Exception:
                why = "it was cancelled" if self._is_cancelled else "it failed at the coordinator"
                await loop.abandon(why)
                raise

    async def _close_process(self, process: DelegatedCode) -> None:
        self._process = None
        await in_thread(process.close)

    def _record_failure(self, error: str, trace: str) -> None:
        status = Status(state="failed")
        with suppress(FileNotFoundError, FedstrideError):
            status = files.read_record(self._folder.status, Status)
        status.state, status.error, status.traceback = "failed", error, trace
        status.waiting_for = ""
        files.write_record(self._folder.status, status)


class Dispatcher:
    def __init__(
        self,
        state: CoordinatorFolder,
        connections: Connections,
        device: str,
        threads: int | None,
        watching: Watching,
    ) -> None:
        self._state, self._connections, self._queue = state, connections, Queue(state)
        self._settings = connections, device, threads, watching
        self._running: dict[asyncio.Task[str], RunningJob] = {}
        self._connected: list[str] | None = None

    async def run_forever(self) -> None:
        """Raises only if the queue or the list of sites can no longer be read or written."""
        try:
            await self._run()
        finally:
            for job in self._running.values():
                job.cancel()

    async def _run(self) -> None:
        is_changed = True
        while True:
            self._connections.review()
            if self._queue.refresh() or is_changed:
                await self._dispatch()
            await self._report()
            tick = asyncio.create_task(asyncio.sleep(TICK, ""))
            await asyncio.wait([tick, *self._running], return_when=asyncio.FIRST_COMPLETED)
            is_changed = bool(ended := [task for task in self._running if task.done()])
            for task in ended:
                entry, error = self._running.pop(task).entry, task.result()
                await in_thread(self._queue.mark, entry, "failed" if error else "done", error)

    async def _dispatch(self) -> None:
        wanted = {job.number for job in self._queue.jobs if not job.is_over}
        for job in self._running.values():
            if job.entry.number not in wanted:
                job.cancel()
        for entry in startable(self._queue.jobs, [job.entry for job in self._running.values()]):
            await in_thread(self._queue.mark, entry, "running")
            job = RunningJob(entry, self._state.run_folder(entry.name))
            self._running[asyncio.create_task(job.run(*self._settings))] = job

    async def _report(self) -> None:
        """Write which workers are connected. Each job's own status has the rest."""
        if (connected := sorted(self._connections.streams)) != self._connected:
            workers = [WorkerStatus(name=name, state="connected") for name in connected]
            status = Status(state="waiting", workers=workers)
            await in_thread(partial(files.write_record, self._state.status, status, durable=False))
            self._connected = connected
