"""Downloads and uploads that outlast a broken link, and resume where it broke."""

import queue
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

import grpc

from fedstride.common.blobs import Blob, Tally, rechunk
from fedstride.common.logs import log
from fedstride.proto import federation_pb2 as pb
from fedstride.proto.federation_pb2_grpc import FederationStub
from fedstride.worker.channel import open_channel, pause_after
from fedstride.worker.identity import Identity
from fedstride.worker.orders import Order
from fedstride.worker.outbox import Parcel
from fedstride.worker.store import GlobalStore

Result = TypeVar("Result")


class _Cut(Exception):
    """The stream ended before its closing message."""


class Transfers:
    """They have their own connection, so that no heartbeat queues behind a model."""

    def __init__(self, identity: Identity, store: GlobalStore) -> None:
        self._identity, self._store = identity, store
        self._channel: grpc.Channel | None = None
        self._stub: FederationStub | None = None

    def download(self, blob: Blob, order: Order) -> Path:
        def attempt(stub: FederationStub) -> Path:
            return self._store.obtain(blob, partial(_chunks_from, stub, blob, order))

        return self._persist(attempt, order)

    def upload(self, parcel: Parcel, order: Order) -> pb.Verdict:
        while True:
            verdict = self._persist(partial(self._offer, parcel, order), order)
            if verdict.outcome != pb.Verdict.RESEND:
                return verdict

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = self._stub = None

    def _offer(self, parcel: Parcel, order: Order, stub: FederationStub) -> pb.Verdict:
        self._store.wait_until_durable()
        grants: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        call = stub.Upload(_parts(parcel, grants.get))
        order.on_withdrawal(call.cancel)
        try:
            for reply in call:
                if reply.HasField("verdict"):
                    return reply.verdict
                grants.put(reply.grant)
        finally:
            grants.put(None)
            call.cancel()
        raise _Cut

    def _persist(self, attempt: Callable[[FederationStub], Result], order: Order) -> Result:
        """Tries until the order is withdrawn: the link's thread knows when to give up."""
        failures = 0
        while True:
            if not self._stub:
                self._channel = open_channel(self._identity.credential, order.welcome.lease_seconds)
                self._stub = FederationStub(self._channel)
            try:
                return attempt(self._stub)
            except (grpc.RpcError, _Cut):
                order.check()
                self.close()
            order.pause(pause_after(failures := failures + 1))
            if failures == 3:
                log.warning("a transfer broke; it will resume when the link is back")


def _chunks_from(stub: FederationStub, blob: Blob, order: Order, offset: int) -> Iterator[bytes]:
    call = stub.Download(pb.DownloadRequest(digest=blob.digest, offset=offset))
    order.on_withdrawal(call.cancel)
    for part in call:
        if part.HasField("closing"):
            return
        yield part.chunk
    raise _Cut


def _parts(parcel: Parcel, granted: Callable[[], int | None]) -> Iterator[pb.UploadPart]:
    yield pb.UploadPart(update=parcel.update)
    if (offset := granted()) is None:
        return
    tally = Tally()
    for chunk in rechunk(parcel.tensors):
        tally.add(chunk)
        if tally.size > offset:
            yield pb.UploadPart(chunk=chunk)
    yield pb.UploadPart(closing=tally.blob().to_proto())
