"""Many workers in one process, each with its own key and connections. They echo each global.

Arguments: the coordinator's state folder and address, and how many workers.
"""

import asyncio
import resource
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from fedstride.common.job.conflicts import WORKER_FEATURES
from fedstride.common.storage.blobs import Blob
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.transport.address import Address
from fedstride.common.transport.credentials import Credential
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.membership.invitations import invite
from fedstride.proto import federation_pb2 as pb
from fedstride.proto.federation_pb2_grpc import FederationStub
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.rpc.channel import DEFAULT_LEASE, channel_arguments
from fedstride.worker.rpc.identity import Identity
from fedstride.worker.rpc.link import BEATS_PER_LEASE


def enrol(state: Path, address: Address, name: str) -> Credential:
    invitation = Credential.from_invitation(invite(CoordinatorFolder(state), name, address, 1))
    own = WorkerFolder(Path(name))
    own.create()
    return Identity(own, lambda: invitation, None).credential


async def attend(credential: Credential) -> None:
    connect = partial(grpc.aio.secure_channel, *channel_arguments(credential, DEFAULT_LEASE))
    control = FederationStub(connect())
    stream, ended = control.Attend(wait_for_ready=True), asyncio.Event()
    digest = Manifest.from_proto((await stream.read()).run_info.manifest).digest
    beating = asyncio.create_task(beat(stream, ended))
    while not (directive := await stream.read()).HasField("end"):
        if directive.HasField("assignment"):
            async with connect() as bulk:  # as a worker in a large federation does
                await echo(FederationStub(bulk), directive.assignment, digest)
    ended.set()
    await beating
    await stream.code()


async def beat(stream: Any, ended: asyncio.Event) -> None:
    while not ended.is_set():
        await stream.write(pb.Heartbeat(ready=True, features=WORKER_FEATURES))
        with suppress(TimeoutError):
            await asyncio.wait_for(ended.wait(), DEFAULT_LEASE / BEATS_PER_LEASE)
    await stream.write(pb.Heartbeat(dismissed=True))
    await stream.done_writing()


async def echo(stub: Any, assignment: pb.Assignment, manifest_digest: str) -> None:
    parts = stub.Download(pb.DownloadRequest(digest=assignment.start.digest))
    chunks = [part.chunk async for part in parts if part.HasField("chunk")]
    update = pb.Update(round_id=assignment.round_id, manifest_digest=manifest_digest, examples=1)
    upload = stub.Upload()
    await upload.write(pb.UploadPart(update=update))
    await upload.read()
    for chunk in chunks:
        await upload.write(pb.UploadPart(chunk=chunk))
    await upload.write(pb.UploadPart(closing=Blob.of(chunks).to_proto()))
    if (verdict := (await upload.read()).verdict).outcome != pb.Verdict.ACCEPTED:
        raise RuntimeError(f"an update did not count: {verdict}")


async def main(credentials: list[Credential]) -> None:
    await asyncio.gather(*map(attend, credentials))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    state, address, count = Path(sys.argv[1]), Address.parse(sys.argv[2]), int(sys.argv[3])
    asyncio.run(main([enrol(state, address, f"site-{index}") for index in range(count)]))
