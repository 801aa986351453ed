"""Updates that must not count, and runs that must not be published."""

import resource
import socket
import struct
from contextlib import ExitStack

import grpc
import pytest

from fedstride.common import limits
from fedstride.common.storage.blobs import Blob
from fedstride.proto import federation_pb2 as pb
from tests.support import reference
from tests.support.faults import limit
from tests.support.peer import Peer, refusal


def doubles(*values):
    return struct.pack(f"<{len(values)}d", *values)


GOOD = doubles(1, 2, 3)
DEFECTS = {
    "tensor w holds NaN": {"data": doubles(1, float("nan"), 3)},
    "tensor w holds an infinity": {"data": doubles(1, 2, float("-inf"))},
    "its digest does not match": {"data": GOOD, "closing": Blob.of([doubles(0, 0, 0)])},
    "more bytes than the model's 24": {"data": GOOD, "chunks": [GOOD, *[bytes(2**20)] * 50]},
    "a chunk of 16 bytes": {"data": doubles(1, 2)},
    "has 24 bytes and claims 25": {"data": GOOD, "closing": Blob(25, Blob.of([GOOD]).digest)},
    "names, shapes or dtypes": {"data": GOOD, "manifest_digest": "0" * 32},
    "claims 4611686018427387904 examples": {"data": GOOD, "examples": 2**62},
    "1025 metrics": {"data": GOOD, "test": dict.fromkeys(map(str, range(1025)), 0.0)},
    "name is over 128": {"data": GOOD, "test": {"x" * 129: 0.0}},
    "\x1b[2J\nforged": {"data": GOOD, "defect": "\x1b[2J\nforged" + "!" * 10**6},
}


def test_each_defect_is_rejected_and_never_touches_the_sum(fed):
    fed.job("Bowl", len(DEFECTS), 2, workers={"quorum": 1}, algorithm={"momentum": 0})
    coordinator = fed.coordinator(setup=limit(resource.RLIMIT_DATA, 2 << 30))
    fed.worker("site-0")
    peer = Peer(fed, "site-1").attend()
    for reason, upload in DEFECTS.items():
        peer.next_assignment()
        verdict = peer.upload(**upload)
        assert verdict.outcome == pb.Verdict.REJECTED and reason in verdict.reason
    assert not peer.next_assignment().train  # the final scores, which would wait out its lease
    peer.upload(b"", closing=None, examples=0)
    peer.dismiss()
    coordinator.succeeds()
    for line, reason in zip(fed.lines(), DEFECTS, strict=True):
        assert line["workers"] == ["site-0"] and reason in line["rejected"]["site-1"]
        assert len(line["rejected"]["site-1"]) <= limits.REASON_LENGTH
    alone = reference.globals_of([[0]] * len(DEFECTS), [4], batch_size=32, lr=0.05, momentum=0)
    expected = [reference.averaged(means) for means in zip(*alone[1:], strict=True)]
    assert fed.model()["w"].tolist() == pytest.approx(expected, abs=1e-9)
    assert "\x1b" not in coordinator.stderr and "\nforged" not in coordinator.stderr


def test_late_repeated_and_cut_updates_never_count(fed):
    coordinator = fed.job("Bowl", 2, 2).coordinator()
    first, second = Peer(fed, "a").attend(), Peer(fed, "b").attend()
    old = first.next_assignment().round_id
    second.next_assignment()
    with pytest.raises(grpc.RpcError, match="expected the closing"):
        first.upload(doubles(9, 9, 9), closing=None)
    for field, value in {"run": "other", "lineage": 1, "round": 2, "attempt": 2}.items():
        round_id = pb.RoundId.FromString(old.SerializeToString())
        setattr(round_id, field, value)
        assert first.upload(GOOD, round_id=round_id).outcome == pb.Verdict.UNWANTED
    # The spool still holds the cut one, whole but for its closing.
    with_nothing_more = {"chunks": [], "closing": Blob.of([GOOD])}
    assert first.upload(b"", **with_nothing_more).outcome == pb.Verdict.RESEND
    assert first.upload(GOOD).outcome == pb.Verdict.ACCEPTED
    assert first.upload(doubles(9, 9, 9)).outcome == pb.Verdict.UNWANTED
    second.upload(doubles(5, 6, 7), examples=3)

    first.next_assignment()
    assert first.download() == doubles(4, 5, 6)
    assert first.upload(doubles(9, 9, 9), round_id=old).outcome == pb.Verdict.UNWANTED
    assert coordinator.status is None and len(fed.lines()) == 1


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("nan", "tensor b holds NaN"),
        ("shape", "tensor b is float32 [3] (buffer) after training, but float32 [2]"),
        ("dtype", "tensor b is float64 [2] (buffer) after training"),
    ],
)
def test_a_run_goes_on_without_a_spoiled_site(fed, how, reason):
    fed.job("Spoiled", 4, 3, options={"how": how}, workers={"quorum": 2}).run().succeeds()
    for line in fed.lines()[1:]:
        assert line["workers"] == ["site-1", "site-2"] and reason in line["rejected"]["site-0"]
    assert fed.model()["b"].tolist() == [0, 0]


def test_a_run_that_cannot_reach_its_quorum_stops_with_its_last_good_model(fed):
    coordinator = fed.job("Spoiled", 4, 2, options={"how": "infinity"}).coordinator()
    for worker in fed.workers():
        worker.fails("The run stopped", "site-0 (tensor b holds an infinity)")
    coordinator.fails("can never get the rest", "last good model, from round 1", "lower local.lr")
    expected = reference.globals_of([[0, 1]], [4, 4], batch_size=32, lr=0.05 * reference.pace(1))[
        -1
    ]
    assert fed.model()["w"].tolist() == pytest.approx(expected)
    assert fed.status().state == "failed" and len(fed.lines()) == 1


@pytest.mark.parametrize("task", ["Bowl", "TestedBowl", "ScoredBowl"])
def test_a_diverged_model_is_never_published(fed, task):
    # Each step multiplies the distance by -4 and the loss by 16: all finite, and 4096 by round 3.
    fed.job(task, 10, 1, local={"lr": 5}, algorithm={"name": "fedavg"})
    fed.run().fails("it diverged", "last good model, from round 0")
    assert fed.model()["w"].tolist() == [1, 1, 1]
    fed.admin("rollback", 0).succeeds()
    fed.run("--set", "local.lr=1").succeeds()
    assert fed.model()["w"].tolist() == [1, 0, 0.5]


def test_a_peer_past_the_limits_is_refused_while_others_carry_on(fed):
    hold = fed.job("Held", 2, 1).hold("site-0", 2)
    coordinator = fed.coordinator(setup=limit(resource.RLIMIT_DATA, 2 << 30))
    fed.worker("site-0")
    fed.until_held(hold)
    flooder, chatterer, hog = (Peer(fed, name) for name in ("flooder", "chatterer", "hog"))
    too_much = grpc.StatusCode.RESOURCE_EXHAUSTED

    codes = (
        refusal(lambda: flooder.stub.Download(pb.DownloadRequest())).code() for _ in range(5000)
    )
    assert too_much in codes
    with pytest.raises(grpc.RpcError, match="heartbeats a second"):
        list(chatterer.stub.Attend(iter([pb.Heartbeat()] * 5000), timeout=60))
    huge = pb.UploadPart(chunk=bytes(5 << 20))
    assert refusal(lambda: hog.stub.Upload(iter([huge]), timeout=60)).code() != grpc.StatusCode.OK

    hold.unlink()
    fed.until(lambda: len(fed.lines()) == 2 and fed.status().state == "done")
    assert "Traceback" not in coordinator.stderr


def test_connections_past_the_limit_are_refused_while_others_carry_on(fed):
    hold = fed.job("Held", 2, 1).hold("site-0", 2)
    coordinator = fed.coordinator(setup=limit(resource.RLIMIT_NOFILE, 150))
    fed.worker("site-0")
    fed.until_held(hold)
    with ExitStack() as stack:
        for _ in range(200):
            last = stack.enter_context(socket.create_connection(("127.0.0.1", fed.port), 10))
        assert last.recv(1) == b""
        hold.unlink()
        coordinator.succeeds()


def test_a_restart_does_not_publish_what_the_last_scores_condemned(fed):
    fed.job("TestedBowl", 3, 1, local={"lr": 5}, algorithm={"name": "fedavg"})
    for _ in range(2):
        fed.run().fails("round 3 is ruined: the test loss", "fedstride rollback 0")
        assert fed.model()["w"].tolist() == [1, 1, 1]
    fed.admin("export", 3, "--out", "x").fails("no checkpoint of round 3")
