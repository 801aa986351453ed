"""Puts a coordinator together, and serves one job to its end, or a queue of them for good."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedstride.common import allocator
from fedstride.common.job.schema import Job, Workers
from fedstride.common.logs import log
from fedstride.common.transport.address import Address, Endpoint
from fedstride.coordinator.connections import Connections
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.loop import Loop
from fedstride.coordinator.membership import invitations
from fedstride.coordinator.membership.authority import Authority
from fedstride.coordinator.membership.sites import Sites
from fedstride.coordinator.rpc import identity_check, service
from fedstride.coordinator.rpc.websocket import WebSocketServer
from fedstride.coordinator.run import job_process
from fedstride.coordinator.run.delegated_code import DelegatedCode
from fedstride.coordinator.run.executor import Executor
from fedstride.coordinator.run.job_code import JobCode
from fedstride.coordinator.standing.dispatcher import Dispatcher, Watching
from fedstride.coordinator.standing.queue import Queue
from fedstride.coordinator.status_writer import Watch, drive_and_report

_THREADS = 256  # each running job may hold one for as long as its own code takes


@dataclass(frozen=True)
class Host:
    """The operator's options, which are no part of the job."""

    listen: Address
    advertise: Endpoint | None = None
    health: Address | None = None
    authority: Authority | None = None
    device: str = "auto"
    threads: int | None = None
    websocket: Address | None = None


def serve(
    job: Job, folder: Path, state: CoordinatorFolder, host: Host, watch: Watch = lambda status: None
) -> None:
    """Serves the job, whose files are in `folder`. `watch` is first called once it listens."""

    async def run(code: JobCode) -> None:
        async with _listening(state, host, job.workers.lease) as (connections, start):
            # A task imports torch, which takes seconds; `invite` works from here on.
            connections.add(loop := Loop(Executor(state, code), connections))
            await drive_and_report(loop, watch, start())

    _tune_allocator()
    state.create()
    with state.locked():
        state.claim(simulated=False)
        with _job_code(job, folder, state, host) as code:
            asyncio.run(run(code))
    log.info("done: %s", state.result())


def serve_queue(state: CoordinatorFolder, host: Host, watching: Watching) -> None:
    """Serves the jobs that are submitted to this folder, until the process is stopped."""

    async def run() -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        async with _listening(state, host, Workers(count=1).lease) as (connections, start):
            await start()
            await Dispatcher(state, connections, host.device, host.threads, watching).run_forever()

    _tune_allocator()
    Queue.create(state := CoordinatorFolder(state.path.absolute()))
    with state.locked():
        job_process.start_server()
        asyncio.run(run())


@contextmanager
def _job_code(job: Job, folder: Path, state: CoordinatorFolder, host: Host) -> Iterator[JobCode]:
    """A task runs in another process, unless this one has imported torch already."""
    code = JobCode(job, folder, state, host.device, host.threads)
    if not job.task or "torch" in sys.modules:
        yield code
        return
    # A fork repeats no import. It is safe only before gRPC has started, and not on macOS.
    methods = iter(["fork"] if sys.platform == "linux" else [])

    def start(code: JobCode) -> job_process.JobProcess:
        return job_process.JobProcess(code, Path.cwd(), "", next(methods, "spawn"))

    with closing(DelegatedCode(code, start)) as delegated:
        yield delegated.code


def _tune_allocator() -> None:
    allocator.reuse_freed_buffers()
    allocator.share_heaps()


@asynccontextmanager
async def _listening(
    state: CoordinatorFolder, host: Host, lease: float
) -> AsyncIterator[tuple[Connections, Callable[[], Awaitable[None]]]]:
    """Binds the ports. Yields the connections, and what starts to take calls."""
    authority = invitations.open_authority(state, host.authority)
    earlier = invitations.recorded_address(state)
    server, bound = service.listen_for_workers(
        host.listen, authority, lease, earlier.port if earlier else None
    )
    servers = [server, service.listen_for_health_checks(host.health)] if host.health else [server]
    tunnel = WebSocketServer(host.websocket, bound) if host.websocket else None
    advertised = invitations.announce(state, bound, host.advertise)
    connections = Connections(Sites(state))
    server.add_generic_rpc_handlers([service.Service(connections, authority).handler()])
    server.add_generic_rpc_handlers([identity_check.handler(connections.auth)])
    async with AsyncExitStack() as stack:

        async def start() -> None:
            stack.push_async_callback(_let_calls_end)
            if tunnel:  # first, so that it stops last
                await tunnel.start()
                stack.push_async_callback(tunnel.stop, grace=0.5)
            for each in servers:
                await each.start()
                stack.push_async_callback(each.stop, grace=0.5)
            log.info("listening on %s; workers reach it at %s", bound, advertised)

        yield connections, start


async def _let_calls_end() -> None:
    """Waits for open calls, since gRPC prints a traceback for each that has to be cancelled."""
    if calls := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(calls, timeout=2)
