"""The stated limits on sites and transfers. Those on jobs and updates are tested with them."""

import queue
import socket
import ssl
import struct

import grpc
import pytest

from fedstride.common import limits
from fedstride.common.errors import FedstrideError
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.membership.sites import add_invitations
from fedstride.proto import federation_pb2 as pb
from tests.support.faults import both, override
from tests.support.peer import Peer


def test_the_last_site_is_invited_and_the_next_is_not(tmp_path):
    (state := CoordinatorFolder(tmp_path)).create()
    add_invitations(state, dict.fromkeys(map(str, range(9999)), "key"), 1)
    with pytest.raises(FedstrideError, match="at most 10000 sites"):
        add_invitations(state, {"the last": "key", "one more": "key"}, 1)
    last, first = add_invitations(state, {"x" * 64: "key", "0": "key"}, 1)
    assert (last.index, first.index) == (9999, 0)


def test_an_upload_queues_until_a_stalled_one_has_lost_its_place(fed):
    tight = both(override(limits, "TRANSFERS", 1), override(limits, "CHUNK_SECONDS", 2))
    fed.job("Bowl", 1, 2).coordinator(setup=tight)
    stalled, queued = (Peer(fed, name).attend() for name in "ab")
    round_id = stalled.next_assignment().round_id
    queued.next_assignment()
    update = pb.Update(round_id=round_id, examples=1, manifest_digest=stalled.manifest.digest)
    (parts := queue.SimpleQueue()).put(pb.UploadPart(update=update))
    call = stalled.stub.Upload(iter(parts.get, None), timeout=60)
    assert next(call).HasField("grant")
    assert queued.upload(bytes(24)).outcome == pb.Verdict.ACCEPTED
    parts.put(None)  # had it kept its place, this would be refused for want of a closing
    with pytest.raises(grpc.RpcError, match="the transfer stalled"):
        next(call)


def test_a_connection_is_told_its_limits_on_streams_and_bytes_in_flight(fed):
    fed.job("Bowl", 1, 1).coordinator()
    credential = Peer(fed, "a").credential
    (own := fed.folder / "own.pem").write_text(credential.key + credential.chain)
    context = ssl.create_default_context(cadata=credential.root)
    context.load_cert_chain(own)
    context.set_alpn_protocols(["h2"])
    link = socket.create_connection(("127.0.0.1", fed.port), 30)
    with context.wrap_socket(link, server_hostname=credential.server_name) as tls:
        frames = tls.makefile("rb")
        size = int.from_bytes(frames.read(9)[:3], "big")  # HTTP/2 begins with its settings
        settings = dict(struct.iter_unpack(">HI", frames.read(size)))
        frames.close()
    assert (settings[3], settings[4]) == (8, 2 << 20)  # streams at once; each one's window
