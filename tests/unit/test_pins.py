"""Real workers that pin each other's keys, before a mock coordinator that cheats."""

import os

import numpy as np
import pytest

from fedstride.common.errors import FedstrideError, SharedError
from fedstride.common.job.schema import Privacy
from fedstride.common.privacy import demands, masks
from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob
from fedstride.common.training.evaluation import Evaluation
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.privacy.masking import Masker
from fedstride.worker.privacy.peers import PeerChecks
from fedstride.worker.privacy.policy import SitePolicy
from fedstride.worker.privacy.signing import SigningKey, line_of, read_pins
from tests.support.memory_worker import Bench, Pull

MASKED = {"secure_aggregation": True}
TALLIED = pb.Update(test_examples=2, tally=pb.Tally(layout=b"any"))


@pytest.fixture(autouse=True)
def no_flushing(monkeypatch):
    monkeypatch.setattr(files, "sync", lambda *paths: None)


class Coordinator:
    """Its sites all have keys, and the first `pinning` of them pin all the others."""

    def __init__(self, folder, count=3, pinning=None, min_peers=0, **keys):
        self.sites = [Bench(folder / str(i), privacy=MASKED, **keys) for i in range(count)]
        self.keys = [SigningKey.read_or_make(site.state) for site in self.sites]
        pins = frozenset(key.public for key in self.keys)
        for index, site in enumerate(self.sites):
            is_pinning = pinning is None or index < pinning
            site.serve(policy=SitePolicy(pins=pins if is_pinning else (), min_peers=min_peers))
        self.peers, self.number = {}, 1

    def tell(self, index, message, change=lambda directive: None):
        directive = (site := self.sites[index]).directive(message)
        directive.run_info.site.index = index
        change(directive)
        return site.go_on(directive).sent[-1][0]

    def assign(self, index, change=lambda directive: None, **fields):
        assignment = self.sites[index].assignment(self.number, **fields)
        update = self.tell(index, assignment, change).update
        self.peers[index] = pb.Peer(index=index, examples=masks.weight(update), keys=update.keys)

    def assign_all(self, **fields):
        for index in range(len(self.sites)):
            self.assign(index, **fields)
        return self

    def invent(self, index, examples=2, key=None):
        """It has a signing key of its own, and claims the view of a real site."""
        checks = PeerChecks(key or SigningKey(os.urandom(32)))
        masker = Masker(index, examples, checks, next(iter(self.peers.values())).keys.view)
        self.peers[index] = pb.Peer(index=index, examples=examples, keys=masker.keys)
        return masker

    def ask(self, index, phase, **fields):
        round_id = pb.RoundId(run="r", round=self.number, attempt=1)
        question = pb.SecureSumRequest(round_id=round_id, phase=phase, **fields)
        return self.tell(index, pb.Directive(secure_sum_request=question)).secure_sum_answer

    def share(self, index=0, threshold=None):
        peers = pb.Peers(threshold=threshold or len(self.peers), peers=self.peers.values())
        return self.ask(index, pb.SHARE, peers=peers)

    def mask(self, threshold=None, among=None):
        """Gives the refusals."""
        sealed = {i: self.share(i, threshold).shares.shares for i in among or self.peers}
        inboxes = {i: pb.Shares(shares={j: sealed[j][i] for j in sealed}) for i in sealed}
        return {self.ask(i, pb.MASK, inbox=inboxes[i]).refusal for i in sealed} - {""}

    def confirm(self, signers, survivors):
        signatures = pb.Shares()
        for index in signers:
            signatures.MergeFrom(self.ask(index, pb.CONFIRM, survivors=survivors).shares)
        return signatures

    def reveal(self, index, survivors, signatures):
        return self.ask(index, pb.REVEAL, survivors=survivors, signatures=signatures)


def test_invented_peers_do_not_count(tmp_path):
    coordinator = Coordinator(tmp_path)
    coordinator.assign(0)
    coordinator.invent(1), coordinator.invent(2)
    assert "requires 2 pinned sites in a sum, and this one has 1" in coordinator.share().refusal


def test_invented_peers_beside_real_ones_never_hold_enough_shares(tmp_path):
    coordinator = Coordinator(tmp_path).assign_all()
    for index in range(3, 7):
        coordinator.invent(index)
    assert "takes a threshold of 7 here, not 4" in coordinator.share(threshold=4).refusal
    assert coordinator.share(threshold=7).shares.shares


@pytest.mark.parametrize("forgery", ["keys", "weight", "index"])
def test_a_pinned_sites_announcement_cannot_be_changed(tmp_path, forgery):
    coordinator = Coordinator(tmp_path).assign_all()
    peer = coordinator.peers[1]
    if forgery == "keys":
        peer.keys.mask = Masker(1, 2).keys.mask
    else:
        setattr(peer, {"weight": "examples", "index": "index"}[forgery], 9)
    assert "did not sign the keys and weight" in coordinator.share().refusal


def test_one_pinned_key_is_one_peer(tmp_path):
    coordinator = Coordinator(tmp_path, min_peers=3)
    coordinator.assign(0), coordinator.assign(1)
    coordinator.invent(2, key=coordinator.keys[1])
    assert "indices 1 and 2 have the same signing key" in coordinator.share().refusal


def test_a_huge_weight_leaves_no_peer_that_counts(tmp_path):
    coordinator = Coordinator(tmp_path).assign_all()
    coordinator.invent(3, examples=10**9)
    assert "beside the weights claimed only 0 would count" in coordinator.share().refusal


def setting(path, value):
    def change(directive):
        *parents, name = path.split(".")
        for parent in parents:
            directive = getattr(directive, parent)
        setattr(directive, name, value)

    return change


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"w": 1.0}, "another model"),
        ({"numbers": {"pace": 0.0}}, "numbers of the algorithm"),
        ({"grid": b"other"}, "other bins"),
        ({"change": setting("assignment.round_id.lineage", 1)}, "another round"),
        ({"change": setting("run_info.task.digest", "f")}, "another task"),
        ({"change": setting("run_info.rounds", 9)}, "another job"),
    ],
)
def test_a_site_refuses_a_peer_that_was_given_anything_else(tmp_path, caplog, fields, cause):
    coordinator = Coordinator(tmp_path, 2)
    coordinator.assign(0, **fields), coordinator.assign(1)
    assert cause in coordinator.share(1).refusal and cause in caplog.text


def test_another_model_under_the_same_name_is_noticed(tmp_path):
    """As after a collision of XXH3, which is no cryptographic hash."""
    coordinator = Coordinator(tmp_path, 2)
    site = coordinator.sites[0]

    def download(blob, directive):
        site.store.path(blob).write_bytes(np.float32([1]).tobytes())
        return site.store.path(blob)

    site.download = download
    assert "another model" in coordinator.assign_all().share().refusal


@pytest.mark.parametrize("has_baseline", [True, False])
def test_sites_may_score_different_models_only_in_a_job_with_their_own(
    tmp_path, monkeypatch, has_baseline
):
    monkeypatch.setattr(Pull, "test_data", Pull.train_data)
    monkeypatch.setattr(Evaluation, "add_to", lambda _, update: update.MergeFrom(TALLIED))
    coordinator = Coordinator(tmp_path, 2, local={"baseline": has_baseline})
    for index, site in enumerate(coordinator.sites):
        site.store.put([np.float32([index]).tobytes()])
        coordinator.assign(index, w=index, train=False, evaluate=True, start_is_own=True)
    assert ("another model" in coordinator.share().refusal) != has_baseline


def test_sites_that_are_shown_different_peers_send_no_update(tmp_path):
    coordinator = Coordinator(tmp_path).assign_all()
    sealed = {1: coordinator.share(1).shares.shares[0]}
    del coordinator.peers[2]
    sealed[0] = coordinator.share(0).shares.shares[0]
    assert "share is damaged" in coordinator.ask(0, pb.MASK, inbox=pb.Shares(shares=sealed)).refusal
    assert not coordinator.sites[0].sent[-1][1]


def test_nobody_reveals_for_survivors_that_too_few_have_signed(tmp_path):
    coordinator = Coordinator(tmp_path, 4, pinning=1).assign_all()
    assert not coordinator.mask(threshold=3)
    everyone, without_3 = [0, 1, 2, 3], [0, 1, 2]
    signatures = coordinator.confirm([0, 1], without_3)
    signatures.MergeFrom(coordinator.confirm([2, 3], everyone))
    for index, survivors in ((0, without_3), (3, everyone)):  # 3 pins nothing, but holds 0's shares
        answer = coordinator.reveal(index, survivors, signatures)
        assert "confirmed by 2 sites, not 3" in answer.refusal
    assert "two sets" in coordinator.ask(2, pb.CONFIRM, survivors=without_3).refusal


def test_a_second_attempt_takes_no_old_signature_and_no_stand_in(tmp_path):
    coordinator, everyone = Coordinator(tmp_path).assign_all(), [0, 1, 2]
    assert not coordinator.mask()
    signatures = coordinator.confirm(everyone, everyone)
    assert all(coordinator.reveal(i, everyone, signatures).shares.shares for i in everyone)
    assert not coordinator.assign_all().mask()
    assert "confirmed by 0 sites" in coordinator.reveal(0, everyone, signatures).refusal
    # The same indices, but the sum would lack site 2's update.
    stand_in = coordinator.assign_all().invent(2)
    sealed = {i: coordinator.share(i).shares.shares[0] for i in (0, 1)}
    sealed[2] = stand_in.share(pb.Peers(threshold=3, peers=coordinator.peers.values())).shares[0]
    assert (
        "over other workers" in coordinator.ask(0, pb.MASK, inbox=pb.Shares(shares=sealed)).refusal
    )


@pytest.mark.parametrize("is_lost", [False, True])
@pytest.mark.parametrize("is_agreed", [True, False])
def test_an_anchor_is_used_only_if_the_peers_had_that_global_too(tmp_path, is_agreed, is_lost):
    coordinator = Coordinator(tmp_path, 2, algorithm={"name": "stride"}).assign_all(w=-8.0)
    assert not (is_agreed and coordinator.mask())
    coordinator.number = 2
    far = Blob.of([np.float32([-8]).tobytes()]).to_proto()
    for site in coordinator.sites if is_lost else ():
        (site.state.globals / far.digest).unlink()
    anchor = pb.Anchor(round=1, blob=far, downloadable=True)
    assert not coordinator.assign_all(anchor=anchor).mask()
    seeds = [site.worker._masking._masked._masker._seed for site in coordinator.sites]
    total = sum(np.frombuffer(site.sent[-1][1], "u4") for site in coordinator.sites)
    masks.apply([masks.Mask(seed, -1) for seed in seeds], 0, total)
    # A step goes from 0 to 2. The momentum adds 0.8 of the way from the anchor.
    assert total.view("i4") / 2**30 * 16 == pytest.approx(2 + is_agreed * 0.8 * 10)


def test_the_fewest_peers_need_no_pins_and_imply_masks(tmp_path):
    coordinator = Coordinator(tmp_path, pinning=0, min_peers=3).assign_all()
    assert "threshold of 3 here, not 2" in coordinator.share(threshold=2).refusal
    del coordinator.peers[2]
    assert "requires 3 sites in a sum, and this one has 2" in coordinator.share().refusal
    for policy in (SitePolicy(min_peers=2), SitePolicy(pins=frozenset([bytes(32)]))):
        with pytest.raises(SharedError, match="requires secure aggregation"):
            policy.check(Privacy())


@pytest.mark.parametrize(
    ("pinned", "others", "min_peers", "threshold"),
    [(2, 0, 0, 2), (3, 0, 0, 3), (4, 0, 0, 3), (9, 0, 0, 7), (9, 2, 0, 9), (9, 2, 8, 10)],
)
def test_the_threshold_is_the_others_and_over_two_thirds_of_the_pinned(
    pinned, others, min_peers, threshold
):
    keys = [bytes([i]) for i in range(pinned + others)]
    peers = [pb.Peer(examples=1, keys=pb.Keys(signer=key)) for key in keys]
    demand = pb.Demand(min_peers=min_peers, pins=keys[:pinned])
    assert demands.least_threshold(peers, demand) == threshold


def test_a_key_is_made_once_and_its_loss_is_refused(tmp_path):
    state = WorkerFolder(tmp_path)
    assert SigningKey.read_or_make(state).public == SigningKey.read_or_make(state).public
    assert state.signing_key.stat().st_mode & 0o077 == 0
    state.signing_key.unlink()
    with pytest.raises(FedstrideError, match="cannot be rebuilt"):
        SigningKey.read_or_make(state)


def test_pins_that_no_sum_could_meet_are_refused_at_the_start():
    key = SigningKey(bytes(32))
    with pytest.raises(FedstrideError, match="Run `fedstride key`"):
        PeerChecks(None, SitePolicy(pins=frozenset([key.public])))
    with pytest.raises(FedstrideError, match="makes 1, itself included"):
        PeerChecks(key, SitePolicy(pins=frozenset([key.public])))


A, B = line_of(b"a" * 32), line_of(b"b" * 32)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_peers_may_hold_comments_and_come_from_windows(tmp_path, encoding):
    text = f"{A} Zürich\r\n\r\n# {line_of(bytes(32))}\r\n  {B}# Oslo\r\n{A}"
    (tmp_path / "peers").write_bytes(text.encode(encoding))
    assert read_pins(tmp_path / "peers") == {b"a" * 32, b"b" * 32}


@pytest.mark.parametrize("line", [B[:-1], B + "A", B[:20] + "x" + B[21:], f"{A} {B}", "secret"])
def test_a_line_that_is_no_key_is_named_and_not_quoted(tmp_path, line):
    (tmp_path / "peers").write_text(f"{A}\n{line}")
    with pytest.raises(FedstrideError, match="Line 2 of") as raised:
        read_pins(tmp_path / "peers")
    assert line not in str(raised.value)


def test_a_file_with_no_key_does_not_turn_pins_off(tmp_path):
    (tmp_path / "peers").write_text("# nobody yet\n")
    with pytest.raises(FedstrideError, match="holds no key"):
        read_pins(tmp_path / "peers")
