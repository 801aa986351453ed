"""Puts a coordinator together, and serves its job to the end."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from fedstride.common import allocator
from fedstride.common.errors import describe
from fedstride.common.job.schema import Job
from fedstride.common.logs import log
from fedstride.common.transport.address import Address, Endpoint
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.loop import Loop, StatusWriter
from fedstride.coordinator.membership import invitations
from fedstride.coordinator.membership.authority import Authority
from fedstride.coordinator.membership.sites import Sites
from fedstride.coordinator.rpc import identity_check, service
from fedstride.coordinator.rpc.websocket import WebSocketServer
from fedstride.coordinator.run.executor import Executor
from fedstride.coordinator.status import Status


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
    job: Job,
    folder: Path,
    state: CoordinatorFolder,
    host: Host,
    watch: Callable[[Status], None] = lambda status: None,
) -> None:
    """Serves the job, whose files are in `folder`. `watch` is first called once it listens."""
    allocator.reuse_freed_buffers()
    allocator.share_heaps()
    state.create()
    with state.locked():
        state.claim(simulated=False)
        asyncio.run(_serve(job, folder, state, host, watch))


async def _serve(
    job: Job, folder: Path, state: CoordinatorFolder, host: Host, watch: Callable[[Status], None]
) -> None:
    authority = invitations.open_authority(state, host.authority)
    earlier = invitations.recorded_address(state)
    server, bound = service.listen_for_workers(
        host.listen, authority, job.workers.lease, earlier.port if earlier else None
    )
    servers = [server, service.listen_for_health_checks(host.health)] if host.health else [server]
    tunnel = WebSocketServer(host.websocket, bound) if host.websocket else None
    advertised = invitations.announce(state, bound, host.advertise)

    # A task imports torch, which takes seconds; `invite` works from here on.
    loop = Loop(Executor(job, folder, state, host.device, host.threads), Sites(state))
    status_writer = StatusWriter(loop, watch)
    server.add_generic_rpc_handlers([service.Service(loop, authority).handler()])
    server.add_generic_rpc_handlers([identity_check.handler(loop.auth)])
    # Started first, so that a resumed round is open before any worker asks for it.
    driving = asyncio.create_task(loop.drive())
    async with AsyncExitStack() as stack:
        stack.push_async_callback(_let_calls_end)
        if tunnel:  # first, so that it stops last
            await tunnel.start()
            stack.push_async_callback(tunnel.stop, grace=0.5)
        for each in servers:
            await each.start()
            stack.push_async_callback(each.stop, grace=0.5)
        log.info("listening on %s; workers reach it at %s", bound, advertised)
        reporting = asyncio.create_task(status_writer.report_forever())
        await asyncio.wait([driving])
        reporting.cancel()
        await asyncio.wait([reporting])
        with suppress(OSError):  # the failure may be of this very disk
            failure = driving.exception()
            await status_writer.report(describe(failure) if failure else "")
    driving.result()
    log.info("done: the model is %s", state.model)


async def _let_calls_end() -> None:
    """Waits for open calls, since gRPC prints a traceback for each that has to be cancelled."""
    if calls := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(calls, timeout=2)
