"""Puts a coordinator together, and serves its job to the end."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from fedstride.common import allocator
from fedstride.common.address import Address
from fedstride.common.errors import describe
from fedstride.common.job import Job
from fedstride.common.logs import log
from fedstride.coordinator import federation, listener
from fedstride.coordinator.authority import Authority
from fedstride.coordinator.layout import CoordinatorState
from fedstride.coordinator.sites import Sites
from fedstride.coordinator.status import Status


@dataclass(frozen=True)
class Host:
    """What the operator chooses, as against the job."""

    listen: Address
    advertise: Address | None = None
    health: Address | None = None
    authority: Authority | None = None
    device: str = "auto"
    threads: int | None = None


def serve(
    job: Job,
    folder: Path,
    state: CoordinatorState,
    host: Host,
    watch: Callable[[Status], None] = lambda status: None,
) -> None:
    """`folder` is where the job's task file is. `watch` is first called once the port is open."""
    allocator.reuse_freed_buffers()
    allocator.share_heaps()
    state.create()
    with state.locked():
        state.claim(simulated=False)
        authority = federation.open_authority(state, host.authority)
        asyncio.run(_serve(job, folder, state, host, authority, watch))


async def _serve(
    job: Job,
    folder: Path,
    state: CoordinatorState,
    host: Host,
    authority: Authority,
    watch: Callable[[Status], None],
) -> None:
    earlier = federation.whereabouts(state)
    server, bound = listener.listen_for_workers(
        host.listen, authority, job.workers.lease, earlier.port if earlier else None
    )
    servers = [server, listener.listen_for_health_checks(host.health)] if host.health else [server]
    advertised = federation.announce(state, bound, host.advertise)

    # These import torch, which takes seconds; `invite` works from here on.
    from fedstride.common.devices import use_device
    from fedstride.coordinator.executor import Executor
    from fedstride.coordinator.loop import Loop
    from fedstride.coordinator.reporter import Reporter
    from fedstride.coordinator.service import Service

    device = use_device(host.device, host.threads)
    loop = Loop(Executor(job, folder, state, device), Sites(state))
    reporter = Reporter(loop, watch)
    server.add_generic_rpc_handlers([Service(loop, authority).handler()])
    # Started first, so that a resumed round is open before any worker asks for it.
    driving = asyncio.create_task(loop.drive())
    async with AsyncExitStack() as stack:
        stack.push_async_callback(_let_calls_end)
        for each in servers:
            await each.start()
            stack.push_async_callback(each.stop, grace=0.5)
        log.info("listening on %s; workers reach it at %s", bound, advertised)
        reporting = asyncio.create_task(reporter.report_forever())
        await asyncio.wait([driving])
        reporting.cancel()
        await asyncio.wait([reporting])
        with suppress(OSError):  # the failure may be of this very disk
            failure = driving.exception()
            await reporter.report(describe(failure) if failure else "")
    driving.result()
    log.info("done: the model is %s", state.model)


async def _let_calls_end() -> None:
    """gRPC prints a traceback for each call that the loop's own shutdown has to cancel."""
    if calls := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(calls, timeout=2)
