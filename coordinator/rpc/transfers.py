"""Sends globals and receives updates, a chunk at a time, resumable from any chunk."""

import asyncio
from collections.abc import Awaitable

import grpc

from fedstride.common import limits
from fedstride.common.storage.blobs import CHUNK, shared_map
from fedstride.common.tensors.deltas import Lengths
from fedstride.common.transport.grpc_io import frame
from fedstride.coordinator.aggregation.spool import Damaged, Defect
from fedstride.coordinator.connections import Connections
from fedstride.coordinator.loop import Loop, in_thread
from fedstride.coordinator.rounds.round import Round
from fedstride.coordinator.rounds.scheduler import UNWANTED
from fedstride.coordinator.rpc.auth import Abort, Caller, Context
from fedstride.proto import federation_pb2 as pb


class Transfers:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._downloads = asyncio.Semaphore(limits.TRANSFERS)
        self._uploads = asyncio.Semaphore(limits.TRANSFERS)

    async def download(self, request: pb.DownloadRequest, context: Context, caller: Caller) -> None:
        async with self._downloads:
            loop = self._connections.loop_of(caller.name)
            if not (loop and (blob := loop.scheduler.downloadable(caller.name, request.digest))):
                raise Abort(grpc.StatusCode.FAILED_PRECONDITION, "your assignment does not name it")
            data = shared_map(loop.executor.store.path(blob))
            for offset in range(request.offset, blob.size, CHUNK):
                chunk = data[offset : offset + CHUNK]
                await _with_timeout(context.write(frame([chunk])))
                loop.scheduler.note_download(len(chunk))
        closing = pb.DownloadPart(closing=blob.to_proto())
        await _with_timeout(context.write(closing.SerializeToString()))

    async def upload(self, _: object, context: Context, caller: Caller) -> None:
        part = await _with_timeout(context.read())
        first = _expect(part, "update", "refusal", "secure_sum_answer")
        loop = self._connections.loop_of(caller.name)
        try:
            if not loop:
                verdict = UNWANTED
            elif first.HasField("update"):
                verdict = await self._receive_update(loop, first.update, context, caller)
            elif first.HasField("refusal"):
                verdict = loop.scheduler.refuse(caller.name, first.refusal)
            else:
                verdict = await self._receive_answer(loop, first.secure_sum_answer, context, caller)
        except Damaged:
            verdict = pb.Verdict(outcome=pb.Verdict.RESEND)
        if loop:
            loop.wake()
        await _with_timeout(context.write(pb.UploadReply(verdict=verdict)))

    async def _receive_update(
        self, loop: Loop, update: pb.Update, context: Context, caller: Caller
    ) -> pb.Verdict:
        scheduler, move = loop.scheduler, None
        if verdict := scheduler.offer(caller.name, update):
            return verdict
        assert scheduler.round
        try:
            if update.examples and not scheduler.exchanges_keys:
                move = await self._spool(loop, scheduler.round, context, caller, update.granted)
        except Defect as error:
            return scheduler.reject(caller.name, str(error), update)
        return loop.scheduler.accept(caller.name, update, move)

    async def _receive_answer(
        self, loop: Loop, reply: pb.SecureSumAnswer, context: Context, caller: Caller
    ) -> pb.Verdict:
        scheduler, name = loop.scheduler, caller.name
        if not ((secure := scheduler.sum) and secure.wants(name) and reply.phase == secure.phase):
            return UNWANTED
        if reply.round_id != scheduler.assignments.round_id(secure.round, name):
            return UNWANTED
        try:
            if reply.phase == pb.MASK and reply.HasField("shares"):
                await self._spool(loop, secure.round, context, caller, is_granted=False)
        except Defect as error:
            reply.refusal = str(error)
        if not secure.wants(name):
            return UNWANTED
        secure.take(name, reply)
        return pb.Verdict(outcome=pb.Verdict.ACCEPTED)

    async def _spool(
        self, loop: Loop, round_: Round, context: Context, caller: Caller, is_granted: bool
    ) -> Lengths:
        """Receive an update's tensors into the spool, and return how far they moved."""
        # The grant comes before any chunk: gRPC would buffer those that we were not ready for.
        async with self._uploads:
            spool = loop.executor.spool
            writer = await in_thread(
                spool.writer, round_, caller.name, loop.index_of(caller), is_granted
            )
            try:
                if not is_granted:
                    grant = pb.UploadReply(grant=writer.incoming.resumed_at)
                    await _with_timeout(context.write(grant))
                while isinstance(part := await _with_timeout(context.read()), memoryview):
                    await in_thread(writer.add, part)
                    round_.bytes_up += len(part)
                closing = _expect(part, "closing").closing
                await in_thread(writer.close, closing.size, closing.digest)
            finally:
                writer.incoming.settle()
        return writer.inspection.move


def _expect(part: object, *kinds: str) -> pb.UploadPart:
    # A cut stream reads just like one that ended, so only a closing part completes an update.
    if not isinstance(part, pb.UploadPart) or part.WhichOneof("kind") not in kinds:
        raise Abort(grpc.StatusCode.INVALID_ARGUMENT, f"expected the {kinds[0]}")
    return part


async def _with_timeout[Result](step: Awaitable[Result]) -> Result:
    """Await one step of a transfer, which gives its place to others if it stalls."""
    try:
        async with asyncio.timeout(limits.CHUNK_SECONDS):
            return await step
    except TimeoutError:
        raise Abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the transfer stalled") from None
    except grpc.aio.BaseError:
        raise Abort(grpc.StatusCode.UNAVAILABLE, "the stream broke") from None
