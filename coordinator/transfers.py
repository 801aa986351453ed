"""Globals down and updates up, a chunk at a time, resumable from any chunk."""

import asyncio
import os
from collections.abc import Awaitable
from typing import TypeVar

import grpc

from fedstride.common import limits
from fedstride.common.blobs import CHUNK
from fedstride.common.logs import log
from fedstride.coordinator.conductor import Conductor
from fedstride.coordinator.gate import Abort, Caller, Context
from fedstride.coordinator.inspection import report_defect
from fedstride.coordinator.round import Round
from fedstride.coordinator.spool import Damaged, Defect
from fedstride.coordinator.threads import in_thread
from fedstride.proto import federation_pb2 as pb

Result = TypeVar("Result")
_UNWANTED = pb.Verdict(outcome=pb.Verdict.UNWANTED)


class Transfers:
    def __init__(self, conductor: Conductor) -> None:
        self._conductor, self._run = conductor, conductor.run
        self._downloads = asyncio.Semaphore(limits.TRANSFERS)
        self._uploads = asyncio.Semaphore(limits.TRANSFERS)

    async def download(self, request: pb.DownloadRequest, context: Context, caller: Caller) -> None:
        async with self._downloads:
            round_, blob = self._conductor.round, self._run.offered(request.digest)
            if not (round_ and round_.wants(caller.name) and blob):
                raise Abort(grpc.StatusCode.FAILED_PRECONDITION, "your assignment does not name it")
            with self._run.store.path(blob).open("rb") as file:
                for offset in range(request.offset, blob.size, CHUNK):
                    chunk = await in_thread(os.pread, file.fileno(), CHUNK, offset)
                    await _patiently(context.write(pb.DownloadPart(chunk=chunk)))
                    round_.bytes_down += len(chunk)
        await _patiently(context.write(pb.DownloadPart(closing=blob.to_proto())))

    async def upload(self, context: Context, caller: Caller) -> None:
        verdict = await self._receive(context, caller)
        await _patiently(context.write(pb.UploadReply(verdict=verdict)))

    async def _receive(self, context: Context, caller: Caller) -> pb.Verdict:
        update = (await _next_part(context, "update")).update
        round_, name = self._conductor.round, caller.name
        if not (round_ and round_.wants(name) and update.ticket == self._run.ticket(round_, name)):
            return _UNWANTED
        if defect := report_defect(update, self._run.manifest):
            return self._reject(round_, name, defect)
        if not round_.trains:
            update.examples = 0
        try:
            if update.examples:
                await self._spool(round_, context, caller)
        except Damaged:
            return pb.Verdict(outcome=pb.Verdict.RESEND)
        except Defect as error:
            return self._reject(round_, name, str(error), update)
        if not round_.wants(name):
            return _UNWANTED
        round_.accept(name, update)
        self._conductor.wake()
        return pb.Verdict(outcome=pb.Verdict.ACCEPTED)

    async def _spool(self, round_: Round, context: Context, caller: Caller) -> None:
        # The grant comes before any chunk: gRPC would buffer those that we were not ready for.
        async with self._uploads:
            intake = await in_thread(self._run.intake, round_, caller.index)
            await _patiently(context.write(pb.UploadReply(grant=intake.resumed_at)))
            while (part := await _next_part(context, "chunk", "closing")).HasField("chunk"):
                chunk = part.chunk
                await in_thread(intake.add, chunk)
                round_.bytes_up += len(chunk)
            await in_thread(intake.close, part.closing.size, part.closing.digest)

    def _reject(
        self, round_: Round, name: str, reason: str, report: pb.Update | None = None
    ) -> pb.Verdict:
        if not round_.wants(name):
            return _UNWANTED
        round_.reject(name, reason, report)
        log.warning("round %d rejected the update of %s: %s", round_.number, name, reason)
        self._conductor.wake()
        return pb.Verdict(outcome=pb.Verdict.REJECTED, reason=reason)


async def _next_part(context: Context, *kinds: str) -> pb.UploadPart:
    part = await _patiently(context.read())
    # A cut stream reads just like one that ended, so only a closing part completes an update.
    if not isinstance(part, pb.UploadPart) or part.WhichOneof("kind") not in kinds:
        raise Abort(grpc.StatusCode.INVALID_ARGUMENT, f"expected {' or '.join(kinds)}")
    return part


async def _patiently(step: Awaitable[Result]) -> Result:
    """A stalled transfer must give its place to others in the end."""
    try:
        return await asyncio.wait_for(step, limits.CHUNK_SECONDS)
    except asyncio.TimeoutError:
        raise Abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the transfer stalled") from None
    except grpc.aio.BaseError:
        raise Abort(grpc.StatusCode.UNAVAILABLE, "the stream broke") from None
