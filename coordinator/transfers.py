"""Globals down and updates up, a chunk at a time, resumable from any chunk."""

import asyncio
import time
from collections.abc import Awaitable
from typing import TypeVar
from weakref import WeakValueDictionary

import grpc

from fedstride.common import limits
from fedstride.common.blobs import CHUNK, Blob, map_file
from fedstride.common.framing import frame
from fedstride.common.logs import log
from fedstride.common.privacy_settings import withhold
from fedstride.coordinator.conductor import Conductor
from fedstride.coordinator.gate import Abort, Caller, Context
from fedstride.coordinator.inspection import report_defect
from fedstride.coordinator.round import Round
from fedstride.coordinator.secure_sum import keys_defect
from fedstride.coordinator.spool import Damaged, Defect
from fedstride.coordinator.threads import in_thread
from fedstride.proto import federation_pb2 as pb

Result = TypeVar("Result")
_UNWANTED = pb.Verdict(outcome=pb.Verdict.UNWANTED)


class Transfers:
    def __init__(self, conductor: Conductor) -> None:
        self._conductor, self._run = conductor, conductor.run
        self._assignments = conductor.assignments
        self._downloads = asyncio.Semaphore(limits.TRANSFERS)
        self._maps: WeakValueDictionary[Blob, memoryview] = WeakValueDictionary()
        self._uploads = asyncio.Semaphore(limits.TRANSFERS)

    async def download(self, request: pb.DownloadRequest, context: Context, caller: Caller) -> None:
        async with self._downloads:
            round_, blob = self._conductor.round, self._assignments.offered(request.digest)
            if not (round_ and round_.wants(caller.name) and blob):
                raise Abort(grpc.StatusCode.FAILED_PRECONDITION, "your assignment does not name it")
            data = self._mapped(blob)
            for offset in range(request.offset, blob.size, CHUNK):
                chunk = data[offset : offset + CHUNK]
                await _patiently(context.write(frame([chunk])))
                round_.bytes_down += len(chunk)
        closing = pb.DownloadPart(closing=blob.to_proto())
        await _patiently(context.write(closing.SerializeToString()))

    def _mapped(self, blob: Blob) -> memoryview:
        """One mapping for all who download it at once."""
        if (data := self._maps.get(blob)) is None:
            data = self._maps[blob] = map_file(self._run.store.path(blob))
        return data

    async def upload(self, _: object, context: Context, caller: Caller) -> None:
        verdict = await self._receive(context, caller)
        await _patiently(context.write(pb.UploadReply(verdict=verdict)))

    async def _receive(self, context: Context, caller: Caller) -> pb.Verdict:
        update = _expect("update", await _patiently(context.read())).update
        if update.phase:
            return await self._receive_answer(update, context, caller)
        round_, name = self._conductor.round, caller.name
        if not (
            round_
            and round_.wants(name)
            and update.ticket == self._assignments.ticket(round_, name)
        ):
            return _UNWANTED
        privacy = self._run.job.privacy
        needs_keys = privacy.secure_aggregation and update.examples and round_.trains
        defect = report_defect(update, self._run.manifest)
        if defect := defect or (keys_defect(update.keys) if needs_keys else None):
            return self._reject(round_, name, defect)
        if privacy.is_differential:
            withhold(update)
        if not round_.trains:
            update.examples = 0
        if not (self._run.sites_evaluate and update.test_examples):
            update.ClearField("test")
        try:
            if update.examples and not needs_keys:
                await self._spool(round_, context, caller, is_granted=update.granted)
        except Damaged:
            return pb.Verdict(outcome=pb.Verdict.RESEND)
        except Defect as error:
            return self._reject(round_, name, str(error), update)
        if not round_.wants(name):
            return _UNWANTED
        round_.accept(name, update)
        round_.seconds[name] = time.monotonic() - round_.seats[name].since
        self._conductor.hall.wake()
        return pb.Verdict(outcome=pb.Verdict.ACCEPTED)

    async def _receive_answer(
        self, reply: pb.Update, context: Context, caller: Caller
    ) -> pb.Verdict:
        """To a question of secure aggregation."""
        secure, name = self._conductor.sum, caller.name
        if not (secure and secure.wants(name) and reply.phase == secure.phase):
            return _UNWANTED
        if reply.ticket != self._assignments.ticket(secure.round, name):
            return _UNWANTED
        try:
            if reply.phase == pb.MASK and not (reply.defect or reply.restarted):
                await self._spool(secure.round, context, caller, is_granted=False)
        except Damaged:
            return pb.Verdict(outcome=pb.Verdict.RESEND)
        except Defect as error:
            reply.defect = str(error)
        if not secure.wants(name):
            return _UNWANTED
        secure.take(name, reply)
        self._conductor.hall.wake()
        return pb.Verdict(outcome=pb.Verdict.ACCEPTED)

    async def _spool(
        self, round_: Round, context: Context, caller: Caller, *, is_granted: bool
    ) -> None:
        # The grant comes before any chunk: gRPC would buffer those that we were not ready for.
        async with self._uploads:
            intake = await in_thread(
                self._run.spool.intake, round_.number, caller.index, is_granted
            )
            try:
                if not is_granted:
                    await _patiently(context.write(pb.UploadReply(grant=intake.arrival.resumed_at)))
                while isinstance(part := await _patiently(context.read()), memoryview):
                    await in_thread(intake.add, part)
                    round_.bytes_up += len(part)
                closing = _expect("closing", part).closing
                await in_thread(intake.close, closing.size, closing.digest)
            finally:
                intake.arrival.settle()

    def _reject(
        self, round_: Round, name: str, reason: str, report: pb.Update | None = None
    ) -> pb.Verdict:
        if not round_.wants(name):
            return _UNWANTED
        round_.reject(name, reason, report)
        log.warning("round %d rejected the update of %s: %s", round_.number, name, reason)
        self._conductor.hall.wake()
        return pb.Verdict(outcome=pb.Verdict.REJECTED, reason=reason)


def _expect(kind: str, part: object) -> pb.UploadPart:
    # A cut stream reads just like one that ended, so only a closing part completes an update.
    if not isinstance(part, pb.UploadPart) or part.WhichOneof("kind") != kind:
        raise Abort(grpc.StatusCode.INVALID_ARGUMENT, f"expected the {kind}")
    return part


async def _patiently(step: Awaitable[Result]) -> Result:
    """A stalled transfer must give its place to others in the end."""
    task = asyncio.ensure_future(step)
    try:
        # Not wait_for, which before Python 3.12 can swallow the cancellation of its caller.
        await asyncio.wait([task], timeout=limits.CHUNK_SECONDS)
        if not task.done():
            raise Abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the transfer stalled")
        return task.result()
    except grpc.aio.BaseError:
        raise Abort(grpc.StatusCode.UNAVAILABLE, "the stream broke") from None
    finally:
        if not (task.cancel() or task.cancelled()):
            task.exception()  # or asyncio would log it as never retrieved
