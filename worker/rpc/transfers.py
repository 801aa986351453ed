"""Downloads and uploads that outlast a broken link, and resume where it broke."""

import queue
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import accumulate
from pathlib import Path

import grpc

from fedstride.common import limits
from fedstride.common.errors import SharedError
from fedstride.common.logs import log
from fedstride.common.storage.blobs import Blob, Bytes, regroup
from fedstride.common.transport.grpc_io import SERVICE, frame, reader
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.audit.log import Audit, RecordedUpload
from fedstride.worker.rpc.channel import TRIES, PermanentErrors, open_channel, pause_after
from fedstride.worker.rpc.directives import Directive
from fedstride.worker.rpc.identity import Identity
from fedstride.worker.storage.outbox import Upload
from fedstride.worker.storage.store import GlobalStore


class _Truncated(Exception):
    """The stream ended before its closing message."""


class _Stub:
    """The generated stub's two transfer methods, with chunks that are framed by hand."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.channel = channel
        self.Download = channel.unary_stream(
            f"/{SERVICE}/Download", pb.DownloadRequest.SerializeToString, reader(pb.DownloadPart)
        )
        self.Upload: grpc.StreamStreamMultiCallable[bytes, pb.UploadReply] = channel.stream_stream(
            f"/{SERVICE}/Upload", None, pb.UploadReply.FromString
        )


class Transfers:
    """Moves blobs on a connection of its own, so that no heartbeat queues behind a model.

    Among many sites that connection is closed after each upload. A small transfer then goes on
    the `link`'s, since a handshake would cost the coordinator more than the transfer itself.
    """

    def __init__(
        self,
        identity: Identity,
        store: GlobalStore,
        audit: Audit,
        link: Callable[[], grpc.Channel | None],
    ) -> None:
        self._link = link
        self._identity, self.store, self.audit = identity, store, audit
        self._stub: _Stub | None = None

    def download(self, blob: Blob, directive: Directive) -> Path:
        if directive.inline_blob and Blob.of([directive.inline_blob]) == blob:
            return self.store.obtain(blob, lambda offset: [directive.inline_blob[offset:]])

        def attempt(stub: _Stub) -> Path:
            return self.store.obtain(blob, partial(_chunks_from, stub, blob, directive))

        return self._retry("A download", attempt, directive, [blob.size])

    def upload(self, upload: Upload, directive: Directive) -> pb.Verdict:
        """Record an upload in the audit log, and then send it."""
        if upload.tensors and directive.message.assignment.granted:
            upload.first.update.granted = True
        for tries in range(TRIES):
            with self.audit.upload(upload, is_resend=tries > 0) as recorded:
                offer = partial(self._offer, upload, recorded, directive)
                sizes = _sizes(upload)
                verdict = self._retry("An upload", offer, directive, sizes)
            if verdict.outcome != pb.Verdict.RESEND:
                break
        else:
            raise SharedError(
                f"The update arrived damaged {TRIES} times. Check this host's memory and disk, "
                "and the coordinator's."
            )
        # The coordinator's gRPC keeps up to a megabyte for each connection that has uploaded.
        if _has_many_sites(directive):
            self.close()
        return verdict

    def close(self) -> None:
        if self._stub:
            self._stub.channel.close()
        self._stub = None

    def _offer(
        self, upload: Upload, recorded: RecordedUpload, directive: Directive, stub: _Stub
    ) -> pb.Verdict:
        grants: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        if upload.first.update.granted:
            grants.put(0)
        call = stub.Upload(_parts(upload, grants.get, self.store.durable, recorded))
        directive.on_withdrawal(call.cancel)
        try:
            for reply in call:
                if reply.HasField("verdict"):
                    return reply.verdict
                grants.put(reply.grant)
        finally:
            grants.put(None)
            call.cancel()
            self.store.durable.result()
            recorded.durable.result()
        raise _Truncated

    def _retry[Result](
        self,
        call: str,
        attempt: Callable[[_Stub], Result],
        directive: Directive,
        sizes: Iterable[int],
    ) -> Result:
        """Retry over a broken link, until the directive is withdrawn."""
        is_small = (total <= limits.SHARED_BYTES for total in accumulate(sizes))
        if _has_many_sites(directive) and all(is_small) and (shared := self._link()):
            try:
                return attempt(_Stub(shared))
            except grpc.RpcError, _Truncated, ValueError:  # the last, if it has been closed
                directive.check()
        permanent, failures = PermanentErrors(call), 0
        while True:
            if not self._stub:
                # On a slow link a ping waits behind the chunks, so each failure lengthens its wait.
                lease = directive.run_info.lease_seconds * 2 ** min(failures, 4)
                self._stub = _Stub(open_channel(self._identity.credential, lease))
            try:
                return attempt(self._stub)
            except (grpc.RpcError, _Truncated) as error:
                directive.check()
                permanent.count(error)
                self.close()
            directive.pause(pause_after(failures := failures + 1))
            if failures == 3:
                log.warning("a transfer broke; it will resume when the link is back")


def _has_many_sites(directive: Directive) -> bool:
    return directive.run_info.site.count > limits.TRANSFERS


def _sizes(upload: Upload) -> Iterator[int]:
    yield upload.first.ByteSize()
    yield from map(len, upload.tensors)


def _chunks_from(stub: _Stub, blob: Blob, directive: Directive, offset: int) -> Iterator[Bytes]:
    call = stub.Download(pb.DownloadRequest(digest=blob.digest, offset=offset))
    directive.on_withdrawal(call.cancel)
    for part in call:
        if not isinstance(part, memoryview):
            return
        yield part
    raise _Truncated


def _parts(
    upload: Upload,
    granted: Callable[[], int | None],
    durable: Future[None],
    recorded: RecordedUpload,
) -> Iterator[bytes]:
    """Yield an upload's parts, on a thread of gRPC's."""
    if not upload.tensors and durable.exception():
        return
    yield upload.first.SerializeToString()
    if (offset := granted()) is None:
        return
    size = 0
    for pieces in regroup(recorded.tensors()):
        if (size := size + sum(map(len, pieces))) > offset:
            yield frame(pieces)
    # The update must not count before its entry is durable, or a global that only the site keeps.
    if recorded.blob and not durable.exception() and not recorded.durable.exception():
        yield pb.UploadPart(closing=recorded.blob.to_proto()).SerializeToString()
