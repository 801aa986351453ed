"""A client that speaks the protocol by hand, to send what a real worker never would."""

import queue

import grpc
import pytest

from fedstride.common.job.conflicts import WORKER_FEATURES
from fedstride.common.storage.blobs import CHUNK, Blob
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.transport.credentials import Credential
from fedstride.proto import federation_pb2 as pb
from fedstride.proto.federation_pb2_grpc import FederationStub
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.rpc.channel import open_channel
from fedstride.worker.rpc.identity import Identity


class Peer:
    def __init__(self, fed, name):
        self.invitation = Credential.from_invitation(fed.invite(name))
        state = WorkerFolder(fed.folder / name)
        state.create()
        self.credential = Identity(state, lambda: self.invitation, None).credential
        self.stub = FederationStub(open_channel(self.credential))
        self.heartbeats = queue.SimpleQueue()

    def attend(self):
        self.heartbeats.put(pb.Heartbeat(ready=True, features=WORKER_FEATURES))
        self.stream = self.stub.Attend(iter(self.heartbeats.get, None), timeout=120)
        self.manifest = Manifest.from_proto(next(self.stream).run_info.manifest)
        return self

    def next_assignment(self):
        self.assignment = next(
            each for each in self.stream if each.HasField("assignment")
        ).assignment
        return self.assignment

    def dismiss(self):
        next(each for each in self.stream if each.HasField("end"))
        self.heartbeats.put(pb.Heartbeat(dismissed=True))

    def download(self):
        parts = self.stub.Download(pb.DownloadRequest(digest=self.assignment.start.digest))
        return b"".join(part.chunk for part in parts)

    def upload(self, data, *, chunks=None, closing=True, **fields):
        """The verdict. `closing` is True for the right one, None for none, or a Blob."""
        right = {"round_id": self.assignment.round_id, "manifest_digest": self.manifest.digest}
        parts = [pb.UploadPart(update=pb.Update(**{"examples": 1, **right, **fields}))]
        chunks = chunks or [data[start : start + CHUNK] for start in range(0, len(data), CHUNK)]
        parts += [pb.UploadPart(chunk=chunk) for chunk in chunks]
        if closing:
            closing = Blob.of([data]) if closing is True else closing
            parts.append(pb.UploadPart(closing=closing.to_proto()))
        return list(self.stub.Upload(iter(parts), timeout=60))[-1].verdict


def refusal(call):
    """The error of a call that must fail before it gives any message."""
    with pytest.raises(grpc.RpcError) as caught:
        next(call())
    return caught.value
