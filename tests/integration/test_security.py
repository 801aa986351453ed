"""Who gets in, who does not, and what they are told."""

import json
import shutil
import stat
from datetime import UTC, datetime, timedelta

import grpc
import pytest
from cryptography import x509

from fedstride.common.errors import FedstrideError
from fedstride.common.transport.credentials import Credential, key_to_pem, new_key
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.membership import authority
from fedstride.coordinator.membership.authority import Authority
from fedstride.coordinator.membership.invitations import open_authority
from fedstride.proto import federation_pb2 as pb
from fedstride.proto.federation_pb2_grpc import FederationStub
from fedstride.worker.rpc.channel import open_channel
from tests.support.faults import override
from tests.support.federation import Federation
from tests.support.peer import Peer, refusal

DENIED, UNAVAILABLE = grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAVAILABLE


@pytest.fixture
def member(fed):
    """An enrolled peer that holds an assignment, and so knows what to ask for."""
    fed.job("Bowl", 1, 1).coordinator()
    peer = Peer(fed, "member").attend()
    peer.next_assignment()
    assert len(peer.download()) == 24
    return peer


def refusals(channel, member):
    """The status of each call that could carry a byte of the model, either way."""
    stub, wanted = (
        FederationStub(channel),
        pb.DownloadRequest(digest=member.assignment.start.digest),
    )
    update = pb.UploadPart(update=pb.Update(round_id=member.assignment.round_id))
    calls = [
        lambda: stub.Attend(iter([pb.Heartbeat(ready=True)]), timeout=30),
        lambda: stub.Download(wanted, timeout=30),
        lambda: stub.Upload(iter([update]), timeout=30),
    ]
    return {refusal(call).code() for call in calls}


def credential_of(fed, name):
    record = json.loads((fed.folder / name / "identity.json").read_text())
    return Credential(**record["credential"])


def test_no_credential_gets_nothing(fed, member):
    assert refusals(grpc.insecure_channel(fed.advertised), member) == {UNAVAILABLE}
    tls = grpc.ssl_channel_credentials(member.credential.root.encode())
    name = [("grpc.default_authority", member.credential.server_name)]
    assert refusals(grpc.secure_channel(fed.advertised, tls, name), member) == {UNAVAILABLE}


def test_a_foreign_authority_gets_nothing(member):
    key = new_key()
    chain = Authority.new().certify_worker("worker 0", key.public_key())
    foreign = member.credential.model_copy(update={"chain": chain, "key": key_to_pem(key)})
    assert refusals(open_channel(foreign), member) == {UNAVAILABLE}


def test_another_key_under_the_same_authority_gets_nothing(fed, member):
    key = new_key()
    for subject in ("worker 0", "worker 99", "www.example.org"):
        chain = open_authority(CoordinatorFolder(fed.state)).certify_worker(
            subject, key.public_key()
        )
        stranger = member.credential.model_copy(update={"chain": chain, "key": key_to_pem(key)})
        assert refusals(open_channel(stranger), member) == {DENIED}


def test_an_invitation_can_only_enrol_and_a_worker_cannot(fed, member):
    for invitation in (member.invitation, Credential.from_invitation(fed.invite("new"))):
        assert refusals(open_channel(invitation), member) == {DENIED}
    assert refusal(lambda: member.stub.Enrol(pb.EnrolRequest())).code() == DENIED


def test_a_worker_cannot_answer_for_another(fed, member):
    other = Peer(fed, "other").attend()
    other.assignment = member.assignment
    assert other.upload(bytes(24)).outcome == pb.Verdict.UNWANTED
    assert refusal(other.download).code() == grpc.StatusCode.FAILED_PRECONDITION


def test_used_expired_replaced_and_revoked_invitations(fed, member):
    shutil.copy(fed.folder / "member.invite", fed.folder / "thief.invite")
    fed.invite("tardy", hours=1e-9)
    older = fed.invite("twice")
    fed.invite("twice")
    (fed.folder / "twice.invite").write_text(older)
    fed.invite("unwelcome")
    fed.admin("revoke", "unwelcome").succeeds()
    reasons = {
        "thief": "already used",
        "tardy": "expired",
        "twice": "newer",
        "unwelcome": "revoked",
    }
    for name, reason in reasons.items():
        fed.worker(name).fails(reason)
        assert not (fed.folder / name / "identity.json").exists()


def test_revoking_ends_open_streams(fed, member):
    fed.admin("revoke", "member").succeeds()
    with pytest.raises(grpc.RpcError, match="revoked"):
        list(member.stream)
    assert refusals(open_channel(member.credential), member) == {DENIED}
    assert fed.states() == {"member": "revoked"}
    fed.admin("revoke", "membre").fails("No site is named membre. The nearest is member")


def test_a_revoked_site_that_is_invited_again_keeps_its_place(fed):
    hold = fed.job("Held", 3, 2).hold("site-0", 2)
    coordinator, (revoked, _) = fed.coordinator(), fed.workers()
    fed.until_held(hold)
    fed.admin("revoke", "site-0").succeeds()
    coordinator.says("site-0 was revoked")
    hold.unlink()
    revoked.fails("revoked")
    fed.worker("site-0").fails("revoked")
    fed.invite("site-0")
    fed.worker("site-0").succeeds()
    coordinator.succeeds()
    assert [(w.name, w.examples) for w in fed.status().workers] == [("site-0", 33), ("site-1", 20)]


def test_a_false_coordinator_gets_nothing(fed, tmp_path):
    coordinator = fed.job("Bowl", 1, 1).coordinator()
    fed.worker("enrolled").succeeds()
    coordinator.succeeds()
    fed.invite("new")
    with Federation(tmp_path / "false") as false:
        false.port = fed.port
        impostor = false.job("Bowl", 1, 1).coordinator()
        false.invite("enrolled")
        impostor.says("listening")
        told = "the certificate there is not that of the coordinator that invited this worker"
        fed.worker("new").fails(told)
        fed.worker("enrolled").says(told)
        assert false.states() == {"enrolled": "invited"}


def test_a_copied_identity_does_not_count_twice(fed):
    fed.job("Bowl", 1, 2).coordinator()
    original = fed.worker("site-0")
    original.says("connected as")
    shutil.copytree(fed.folder / "site-0", fed.folder / "copy")
    copy = fed.command("worker", "--task", fed.task, "--state", "copy")
    loser = fed.until(lambda: next((each for each in (original, copy) if each.status), None))
    loser.fails("Another worker is running with a copy of this identity")
    assert fed.status().waiting_for.startswith("1 of 2 workers")


def test_certificates_renew_before_they_expire(fed):
    brief = override(authority, "WORKER_LIFETIME", timedelta(seconds=5))
    fed.job("Bowl", 1, 2, workers={"lease": 3})
    coordinator, worker = fed.coordinator(setup=brief), fed.worker("site-0")
    worker.says("enrolled")
    first = x509.load_pem_x509_certificate(credential_of(fed, "site-0").chain.encode())
    fed.until(lambda: datetime.now(UTC) > first.not_valid_after_utc + timedelta(seconds=1))
    coordinator.kill()
    for process in (fed.coordinator(), fed.worker("site-1"), worker):
        process.succeeds()


def test_an_expired_certificate_is_named_and_a_new_invitation_mends_it(fed):
    stale = override(authority, "WORKER_LIFETIME", timedelta(days=-1))
    coordinator, worker = fed.job("Bowl", 1, 1).coordinator(setup=stale), fed.worker("site-0")
    worker.says("this worker's certificate expired on")
    coordinator.kill()
    coordinator = fed.coordinator()
    fed.invite("site-0")
    worker.succeeds()
    coordinator.succeeds()


def test_no_certificate_that_a_worker_checks_depends_on_its_clock():
    authority = Authority.new()
    for pem in (authority.root, authority.server_identity()[1]):
        certificate = x509.load_pem_x509_certificate(pem.encode())
        assert certificate.not_valid_before_utc.year < 1970  # where a dead battery leaves a clock
        assert certificate.not_valid_after_utc.year == 9999


def test_state_is_private_and_no_secret_is_logged(fed):
    coordinator = fed.job("Bowl", 2, 1).coordinator()
    fed.admin("invite", "site-0", "--out", "site-0.invite").succeeds()
    worker, line = fed.worker("site-0").succeeds(), (fed.folder / "site-0.invite").read_text()
    pasted = fed.command("worker", "--task", fed.task, "--state", "x", "--invite", line.strip())
    pasted.fails("--invite takes a file")
    coordinator.succeeds()
    private = [fed.state, fed.folder / "site-0", fed.folder / "site-0.invite"]
    for path in (*private, *private[0].rglob("*"), *private[1].rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
    key = credential_of(fed, "site-0").key.splitlines()[2]
    for process in (coordinator, worker, pasted):
        assert key not in process.stderr and line[20:60] not in process.stderr
    assert not any(key.encode() in p.read_bytes() for p in fed.state.rglob("*") if p.is_file())


def test_names_stay_text(fed):
    name = "../[red]Zürich $(x) :smile:"
    coordinator = fed.job("Bowl", 1, 1).coordinator()
    (fed.folder / "odd.invite").write_text(fed.admin("invite", name).succeeds().stdout)
    fed.worker("odd").succeeds()
    assert f"{name} joined" in coordinator.succeeds().stderr
    assert fed.lines()[0]["workers"] == [name]
    assert name in fed.admin("status").succeeds().stdout
    assert not list(fed.folder.parent.rglob("*Zürich*"))
    for bad in ("a\x1b[2J", "two\nlines", "", "x" * 65):
        assert "\x1b" not in fed.admin("invite", bad).fails("1 to 64 printable").stderr


def test_an_invitation_survives_mail_but_not_truncation(fed):
    line = fed.invite("a")
    assert len(line.splitlines()) == 1
    wrapped = "\r\n".join(line[start : start + 72] for start in range(0, len(line), 72))
    assert Credential.from_invitation(f"  {wrapped}\r\n\r\n") == Credential.from_invitation(line)
    for damaged in (line[:-3], line[:500], line[11:], line[:300] + line[304:], ""):
        with pytest.raises(FedstrideError, match="damaged or cut short"):
            Credential.from_invitation(damaged)
