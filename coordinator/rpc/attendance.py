"""The Attend call: heartbeats go up to the site's job, and that job's directives come down."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime

import grpc
from cryptography import x509

from fedstride.common import logs
from fedstride.common.job.conflicts import STANDING
from fedstride.common.storage.blobs import Blob
from fedstride.coordinator.connections import Connections, Stream
from fedstride.coordinator.loop import Loop
from fedstride.coordinator.membership.authority import Authority
from fedstride.coordinator.rpc.auth import Caller, Context
from fedstride.coordinator.run.run import Run
from fedstride.proto import federation_pb2 as pb


class Attendance:
    """One worker's call."""

    def __init__(
        self, connections: Connections, authority: Authority, context: Context, caller: Caller
    ) -> None:
        self._connections, self._authority = connections, authority
        self._context, self._caller, self._stream = context, caller, Stream()
        self._renewal_due = authority.renewal_due(caller.certificate)
        self._run: Run | None = None
        """The stage of the job that the worker has been told of."""
        self._is_checked = False
        """Whether the site's job knows the worker's features."""
        self._is_idle = False
        """Whether the last that its job told the worker was to wait."""

    async def serve(self) -> None:
        name, stream = self._caller.name, self._stream
        self._connections.streams[name] = stream
        tasks = asyncio.create_task(self._listen()), asyncio.create_task(self._tell())
        try:
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            del self._connections.streams[name]
            if stream.loop and self._run:
                self._run.scheduler.roster.connected.discard(name)
                stream.loop.wake()

    async def _listen(self) -> None:
        stream = self._stream
        while isinstance(heartbeat := await self._context.read(), pb.Heartbeat):
            self._connections.auth.charge(self._caller.key)
            stream.heartbeat = heartbeat
            if stream.loop and stream.loop.run is self._run:
                self._pass_on(stream.loop, heartbeat)
            if not self._stays_idle() or datetime.now(UTC) >= self._renewal_due:
                stream.changed.set()

    def _stays_idle(self) -> bool:
        """Whether there is nothing to tell, as after most heartbeats of a large federation."""
        run = self._run if self._is_idle else None
        return run is not None and run.scheduler.directive(self._caller.name).HasField("idle")

    def _pass_on(self, loop: Loop, heartbeat: pb.Heartbeat) -> None:
        name = self._caller.name
        logs.job_name.set(loop.name)
        if not self._is_checked:
            loop.scheduler.check_features(name, heartbeat.features)
            self._is_checked = True
        if loop.scheduler.hear(name, loop.index_of(self._caller), heartbeat):
            loop.wake()

    async def _tell(self) -> None:
        with suppress(grpc.aio.BaseError):
            await self._follow(await self._await_job())
            return
        await asyncio.Future()  # a broken stream ends the listening too, after its last heartbeat

    async def _await_job(self) -> Loop:
        stream, is_told = self._stream, False
        while not (loop := self._connections.loop_of(self._caller.name)):
            # An older worker would take any first message for a RunInfo.
            if stream.heartbeat and STANDING in stream.heartbeat.features:
                await self._renew_if_due()
                if not is_told:
                    await self._context.write(pb.Directive(idle=pb.Idle()))
                    is_told = True
                    continue
            await stream.changed.wait()
            stream.changed.clear()
        return loop

    async def _follow(self, loop: Loop) -> None:
        """Send the RunInfo and then, once the worker's features are checked, each directive."""
        stream, name, index = self._stream, self._caller.name, loop.index_of(self._caller)
        stream.loop, self._run, told = loop, loop.run, None
        loop.scheduler.roster.connected.add(name)
        if stream.heartbeat:
            self._pass_on(loop, stream.heartbeat)
        else:
            loop.scheduler.hear(name, index, pb.Heartbeat())
        run_info = loop.scheduler.assignments.run_info(name, index)
        await self._context.write(pb.Directive(run_info=run_info))
        while loop in self._connections.loops and loop.run is self._run:
            stream.changed.clear()
            if self._is_checked:
                await self._renew_if_due()
                try:
                    directive = loop.scheduler.directive(name)
                    # Never on a new stream, in case an inline blob was too much for the last.
                    is_news, is_first, told = directive != told, told is None, directive
                    self._is_idle = directive.HasField("idle")
                    sent = _with_inline_blob(loop, directive) if is_news and not is_first else told
                except Exception as error:
                    loop.fail(error)
                else:
                    if is_news:
                        await self._context.write(sent)
            await stream.changed.wait()

    async def _renew_if_due(self) -> None:
        if datetime.now(UTC) >= self._renewal_due:
            subject = self._connections.sites.entries[self._caller.index].worker_subject
            key = self._caller.certificate.public_key()
            chain = self._authority.certify_worker(subject, key).encode()
            self._renewal_due = self._authority.renewal_due(x509.load_pem_x509_certificate(chain))
            await self._context.write(pb.Directive(renewal=pb.Certificate(chain=chain)))


def _with_inline_blob(loop: Loop, directive: pb.Directive) -> pb.Directive:
    """Add the one blob that an assignment's worker needs, if that is known and small."""
    assignment, scheduler = directive.assignment, loop.scheduler
    blob = assignment.deltas[-1].difference if assignment.deltas else assignment.start
    is_known = not assignment.deltas or assignment.anchor.round == assignment.round_id.round - 1
    is_ours = blob.digest and not assignment.start_is_own
    if not (is_ours and is_known and scheduler.assignments.is_small(blob.size)):
        return directive
    scheduler.note_download(blob.size)
    inline_blob = loop.executor.store.path(Blob.from_proto(blob)).read_bytes()
    return pb.Directive(assignment=assignment, inline_blob=inline_blob)
