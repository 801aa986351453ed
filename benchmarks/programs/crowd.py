"""Many workers in one process, each with its own key and connections. They echo each global.

Arguments: the folder of their invitations, and a file for the crowd's counts. They enrol and
connect at once, and say that they are ready when the file `ready` exists.
"""

import asyncio
import gc
import resource
import sys
import time
from contextlib import nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import Any

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from pydantic import BaseModel

from fedstride.common import allocator, limits
from fedstride.common.job.conflicts import WORKER_FEATURES
from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.transport.credentials import Credential, key_to_pem, new_key
from fedstride.common.transport.grpc_io import SERVICE, frame, reader
from fedstride.proto import federation_pb2 as pb
from fedstride.proto.federation_pb2_grpc import FederationStub
from fedstride.worker.rpc.channel import DEFAULT_LEASE, channel_arguments, pause_after
from fedstride.worker.rpc.link import beat_seconds, retry_seconds

ENROLLING = 128  # at once
TRANSFERRING = 64  # at once, or this one process would hold a thousand models


class Counts(BaseModel):
    connected: int = 0
    connections: int = 0
    """How many streams have begun."""
    longest_gap: float = 0
    """Seconds between two heartbeats that one stream has sent."""
    missed: int = 0
    """Heartbeats that were not sent before the next was due."""


class Client:
    def __init__(self, credential: Credential, counts: Counts, turn: asyncio.Semaphore) -> None:
        self._arguments = channel_arguments(credential, DEFAULT_LEASE)
        self._counts, self._turn = counts, turn
        self._sites, self._failures, self._digest = 1, 0, ""

    async def run(self, ready: asyncio.Event) -> None:
        """Attend until the job ends, and connect again as a worker does."""
        while True:
            with suppress(grpc.aio.AioRpcError):
                async with grpc.aio.secure_channel(*self._arguments) as channel:
                    if await self._attend(channel, ready):
                        return
            self._failures += 1
            await asyncio.sleep(retry_seconds(self._failures, self._sites))

    async def _attend(self, channel: Any, ready: asyncio.Event) -> bool:
        stream: Any = FederationStub(channel).Attend()
        run_info = (await stream.read()).run_info
        self._sites, self._failures = run_info.site.count, 0
        self._digest = self._digest or Manifest.from_proto(run_info.manifest).digest
        self._counts.connected += 1
        self._counts.connections += 1
        ended = asyncio.Event()
        beating = asyncio.create_task(self._beat(stream, ready, ended))
        working: asyncio.Task[None] | None = None
        try:
            while directive := await stream.read():
                if directive.HasField("end"):
                    ended.set()
                    await beating
                    await stream.code()
                    return True
                if directive.HasField("assignment"):
                    working = asyncio.create_task(self._echo(channel, directive))
            return False
        finally:
            self._counts.connected -= 1
            for task in filter(None, (beating, working)):
                task.cancel()

    async def _beat(self, stream: Any, ready: asyncio.Event, ended: asyncio.Event) -> None:
        counts, last = self._counts, time.monotonic()
        seconds = beat_seconds(DEFAULT_LEASE, self._sites)
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while not ended.is_set():
                await stream.write(pb.Heartbeat(ready=ready.is_set(), features=WORKER_FEATURES))
                gap, last = time.monotonic() - last, time.monotonic()
                counts.longest_gap = max(counts.longest_gap, gap)
                counts.missed += gap > 2 * seconds
                with suppress(TimeoutError):
                    await asyncio.wait_for(ended.wait(), seconds)
            await stream.write(pb.Heartbeat(dismissed=True))
            await stream.done_writing()

    async def _echo(self, shared: Any, directive: pb.Directive) -> None:
        """On a new connection unless the model is small, as a worker among many sites does."""
        is_small = directive.assignment.start.size <= limits.SHARED_BYTES
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the round will lack it
            async with (
                self._turn,
                nullcontext(shared)
                if is_small
                else grpc.aio.secure_channel(*self._arguments) as channel,
            ):
                await echo(channel, directive, self._digest)


async def echo(channel: Any, directive: pb.Directive, manifest_digest: str) -> None:
    assignment, chunks = directive.assignment, [directive.inline_blob]
    if not directive.inline_blob:
        download = channel.unary_stream(f"/{SERVICE}/Download", None, reader(pb.DownloadPart))
        parts = download(pb.DownloadRequest(digest=assignment.start.digest).SerializeToString())
        chunks = [part async for part in parts if isinstance(part, memoryview)]
    update = pb.Update(round_id=assignment.round_id, manifest_digest=manifest_digest, examples=1)
    update.granted = assignment.granted
    upload = channel.stream_stream(f"/{SERVICE}/Upload", None, pb.UploadReply.FromString)()
    await upload.write(pb.UploadPart(update=update).SerializeToString())
    if not update.granted:
        await upload.read()
    for chunk in chunks:
        await upload.write(frame([chunk]))
    await upload.write(pb.UploadPart(closing=Blob.of(chunks).to_proto()).SerializeToString())
    await upload.read()


async def enrol(path: Path, turn: asyncio.Semaphore) -> Credential:
    async with turn:
        invitation, key = Credential.from_invitation(path.read_text()), new_key()
        builder = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
        signed = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.DER)
        request = pb.EnrolRequest(signing_request=signed)
        arguments = channel_arguments(invitation, DEFAULT_LEASE)
        for failures in count(1):
            try:
                async with grpc.aio.secure_channel(*arguments) as channel:
                    reply = await FederationStub(channel).Enrol(request)
                    break
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.PERMISSION_DENIED:
                    raise
            await asyncio.sleep(pause_after(failures))
    return invitation.model_copy(update={"chain": reply.chain.decode(), "key": key_to_pem(key)})


async def main(invitations: Path, report: Path) -> None:
    counts, ready = Counts(), asyncio.Event()
    enrolling, transferring = asyncio.Semaphore(ENROLLING), asyncio.Semaphore(TRANSFERRING)

    async def work(path: Path) -> None:
        await Client(await enrol(path, enrolling), counts, transferring).run(ready)

    working = asyncio.gather(*map(work, invitations.iterdir()))
    while not working.done():
        await asyncio.wait([working], timeout=0.25)
        files.write_record(report, counts, durable=False)
        if Path("ready").exists():
            ready.set()
    working.result()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    allocator.reuse_freed_buffers()
    gc.set_threshold(100_000)  # a collection among all these clients would delay their heartbeats
    asyncio.run(main(Path(sys.argv[1]), Path(sys.argv[2])))
