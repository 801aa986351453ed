"""Secure aggregation's two state machines, joined in memory."""

import itertools
import math
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedstride.common.job.schema import Guarantee, Privacy, Workers
from fedstride.common.privacy import masks, shamir
from fedstride.common.privacy.fixed_point import FixedPoint
from fedstride.common.tensors.packing import Packing, TensorSpec
from fedstride.coordinator.rounds.roster import Roster
from fedstride.coordinator.rounds.round import Close, Draw, Halt, Retry, Round, Wait
from fedstride.coordinator.rounds.secure_sum import SecureSum
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.privacy.masking import Masker, Unsafe
from fedstride.worker.privacy.opened_sums import OpenedSums


class Attempt:
    """Worker i's update is the words (i, 2i, ...)."""

    def __init__(self, count, absent=0, empty=0, draw=None, min_peers=0, **rules):
        """The last workers are absent, and those before them have no examples. 0 demands."""
        self.roster = Roster(30)
        self.workers = {i: Masker(i, 1) for i in range(count - absent - empty)}
        for index in range(count):
            self.roster.join(str(index), index, 0)
        self.round = Round(1, Workers(count=count, **rules), 0, self.roster, draw=draw)
        self.round.advance(0)
        for index in range(count - absent, count):
            self.roster.leave(str(index), "killed")
        self.round.advance(0)
        for name in sorted(self.round.unanswered, key=int):
            if worker := self.workers.get(int(name)):
                demand = pb.Demand(min_peers=min_peers * (name == "0"))
                self.round.accept(name, pb.Update(examples=1, keys=worker.keys, demand=demand))
            elif int(name) < count - absent:
                self.round.accept(name, pb.Update())
        self.sum, self.total = SecureSum(self.round, self.roster, None), np.zeros(5, np.uint32)

    def phase(self, phase, without=()):
        for name in self.sum.begin(phase, 0):
            if int(name) in without:
                self.roster.leave(name, "killed")
            else:
                self.sum.take(name, self.answer(int(name), self.sum.question(name, pb.RoundId())))
        return self.sum.advance(0)

    def answer(self, index, question):
        worker, reply = self.workers[index], pb.SecureSumAnswer(phase=question.phase)
        if question.phase == pb.SHARE:
            reply.shares.CopyFrom(worker.share(question.peers))
        elif question.phase == pb.REVEAL:
            reply.shares.CopyFrom(worker.reveal(set(question.survivors)))
        else:
            words = np.arange(1, 6, dtype=np.uint32) * index
            masks.apply(worker.masks(question.inbox), 0, words)
            self.total += words
        return reply

    def opened(self):
        assert self.sum.open() == Close()
        masks.apply(self.round.residue, 0, self.total)
        return self.total.tolist()


@given(
    st.lists(st.sampled_from([None, None, pb.SHARE, pb.MASK, pb.REVEAL]), min_size=2, max_size=7)
)
def test_it_opens_the_survivors_sum_if_over_half_stay_and_else_nothing(fates):
    attempt = Attempt(len(fates))
    for phase in (pb.SHARE, pb.MASK, pb.REVEAL):
        decision = attempt.phase(phase, [i for i, fate in enumerate(fates) if fate == phase])
        if 2 * sum(fate is None or fate > phase for fate in fates) <= len(fates):
            assert isinstance(decision, Retry)
            assert not attempt.round.residue
            return
        assert decision == Close()
    survivors = [i for i, fate in enumerate(fates) if fate in (None, pb.REVEAL)]
    assert attempt.opened() == [sum(survivors) * k for k in range(1, 6)]
    assert list(attempt.round.accepted) == list(map(str, survivors))


def test_a_hundred_workers_of_which_49_drop_out():
    attempt = Attempt(100)
    for phase, lost in ((pb.SHARE, range(9)), (pb.MASK, range(9, 30)), (pb.REVEAL, range(30, 49))):
        assert attempt.phase(phase, lost) == Close()
    assert attempt.opened()[0] == sum(range(30, 100))


@pytest.mark.parametrize(
    ("count", "setting", "threshold"),
    [
        (20, {"absent": 9}, 11),
        (20, {"absent": 9, "quorum": 2}, 11),
        (20, {"absent": 9, "draw": Draw([str(i) for i in range(11)], 11)}, 11),  # after a restart
        (20, {"empty": 17}, 2),
        (20, {"min_peers": 18}, 18),
        (20, {"min_peers": 21}, 11),  # that site will refuse, and the others do without it
        (20, {"quorum": 20}, 11),
        (60, {"absent": 40, "per_round": 10}, 6),  # a replacement takes an absent worker's place
    ],
)
def test_the_threshold_is_over_half_of_the_round_whoever_announces_keys(count, setting, threshold):
    attempt = Attempt(count, **setting)
    for phase in (pb.SHARE, pb.MASK, pb.REVEAL):
        assert attempt.phase(phase) == Close()
    assert attempt.sum.threshold == threshold
    assert attempt.opened()[0] == sum(map(int, attempt.sum.survivors))


def test_nothing_is_shared_among_half_of_a_round_until_another_worker_is_back():
    attempt = Attempt(4, absent=2, quorum=2)
    assert attempt.sum.begin(pb.SHARE, 0) == []
    assert isinstance(attempt.sum.advance(0), Wait)
    attempt.roster.hear("3", 1)
    assert isinstance(attempt.sum.advance(1), Retry)


def test_a_sum_waits_for_the_peers_that_a_site_requires_if_it_cannot_do_without_that_site():
    attempt = Attempt(3, absent=1, min_peers=3)
    assert "3 updates for its secure sum, as 0 requires" in attempt.phase(pb.SHARE).reason
    attempt.roster.hear("2", 1)
    assert isinstance(attempt.sum.advance(1), Retry)


def test_a_sum_that_another_attempt_would_not_fill_halts():
    attempt = Attempt(4, absent=2, quorum=2)
    for name in "23":
        attempt.round.reject(name, "NaN")
    assert "2 (NaN)" in attempt.phase(pb.SHARE).reason
    attempt = Attempt(4, absent=2, quorum=2, deadline=1)
    for name in "23":
        attempt.roster.hear(name, 2)
    attempt.sum.begin(pb.SHARE, 2)
    assert "raise workers.quorum" in attempt.sum.advance(2).reason


def test_a_wrong_share_is_noticed():
    attempt = Attempt(3)
    attempt.phase(pb.SHARE), attempt.phase(pb.MASK)
    attempt.workers[0]._held[2] = os.urandom(66)
    attempt.phase(pb.REVEAL)
    assert attempt.sum.open() == Halt("the shares of the secret of 2 do not fit together")


def test_a_worker_reveals_one_kind_of_share_for_each_peer_and_never_for_too_few():
    attempt = Attempt(5)
    attempt.phase(pb.SHARE), attempt.phase(pb.MASK)
    worker = attempt.workers[0]
    for survivors, why in (({0, 1}, "too few"), ({1, 2, 3}, "wrong"), ({0, 1, 7}, "wrong")):
        with pytest.raises(Unsafe, match=why):
            worker.reveal(survivors)
    assert worker.reveal({0, 1, 2, 3}) == worker.reveal({0, 1, 2, 3})
    with pytest.raises(Unsafe, match="two sets of survivors"):
        worker.reveal({0, 1, 2, 3, 4})


@pytest.mark.parametrize(("count", "threshold"), [(4, 2), (1, 1), (3, 4)])
def test_a_worker_refuses_a_threshold_that_protects_nothing(count, threshold):
    workers = [Masker(index, 1) for index in range(count)]
    peers = [pb.Peer(index=i, examples=1, keys=each.keys) for i, each in enumerate(workers)]
    with pytest.raises(Unsafe, match=r"too (low|few)"):
        workers[0].share(pb.Peers(threshold=threshold, peers=peers))


def test_the_record_of_openings_outlasts_its_process_and_a_torn_write(tmp_path):
    path = tmp_path / "openings"
    OpenedSums(path).record(["round 1", "update a"], {0, 1, 2})
    path.write_bytes(path.read_bytes() + b"torn")
    OpenedSums(path).record(["round 2", "update b"], {0, 1})
    OpenedSums(path).record(["round 1", "update a"], {2, 1, 0})
    for subjects in (["round 1", "update c"], ["round 3", "update a"], ["round 2"]):
        with pytest.raises(Unsafe):
            OpenedSums(path).record(subjects, {0, 2})
    OpenedSums(path).record(["round 3"], {0, 1})  # a refusal records nothing


def test_a_deadline_drops_the_late_only_once_enough_have_answered():
    attempt = Attempt(3)
    secure = attempt.sum = SecureSum(attempt.round, attempt.roster, deadline=1)
    for name in secure.begin(pb.SHARE, 0)[:2]:
        assert isinstance(secure.advance(5), Wait)
        secure.take(name, attempt.answer(int(name), secure.question(name, pb.RoundId())))
    assert isinstance(secure.advance(0.5), Wait)
    assert secure.advance(5) == Close()


def test_shamir_by_hand_and_at_its_threshold():
    # 5 + 3x + 2x^2 is 10, 19 and 49 at 1, 2 and 4.
    shares = {holder: value.to_bytes(33, "big") for holder, value in {0: 10, 1: 19, 3: 49}.items()}
    assert shamir.combine(shares) == (5).to_bytes(32, "big")
    secret = b"\xff" * 32
    shares = shamir.split(secret, 3, [0, 4, 9, 9999])
    for size in (2, 3, 4):
        for some in itertools.combinations(shares.items(), size):
            assert (shamir.combine(dict(some)) == secret) == (size >= 3)


def test_a_mask_is_aes_256_in_counter_mode():
    # The zero block under the zero key, from NIST's known answers. Then counters never repeat.
    words = np.zeros(100_000, np.uint32)
    masks.apply([masks.Mask(bytes(32), 1)], 0, words)
    assert words[:4].tobytes().hex() == "dc95c078a2408989ad48a21492842087"
    later = np.zeros(100_000, np.uint32)
    masks.apply([masks.Mask(bytes(32), 1)], words.nbytes, later)
    assert len(np.unique(np.concatenate([words, later]).view(np.uint64))) == 100_000


def fixed_point(tmp_path, count, **privacy):
    (tmp_path / "start").write_bytes(bytes(4 * count))
    packing = Packing([TensorSpec(("w",), "float32", (count,), "trainable")])
    return FixedPoint(packing, Privacy(**privacy)), packing.blocks[0], tmp_path / "start"


@pytest.mark.parametrize("sites", [2, 3, 1000])
def test_the_sum_cannot_overflow_at_the_edge_of_the_range(tmp_path, sites):
    fixed, block, start = fixed_point(tmp_path, 3)
    update = [np.float32([16, -16, 1e-3]).tobytes()]
    assert fixed.defect(start, update) is None
    [words] = fixed.encode(start, update, 1 / sites, [])
    mean = fixed.decode(block, np.frombuffer(words, np.uint32) * np.uint32(sites), 1)
    assert mean == pytest.approx([16, -16, 1e-3], abs=sites * 16 * 2**-31, rel=2**-22)


@pytest.mark.parametrize(
    ("value", "why"), [(-16.01, "raise privacy.range"), (math.nan, "NaN"), (math.inf, "infinity")]
)
def test_nothing_is_clipped_silently(tmp_path, value, why):
    fixed, _, start = fixed_point(tmp_path, 2)
    assert why in fixed.defect(start, [np.float32([0, value]).tobytes()])


def test_rounding_never_takes_a_move_past_its_clip(tmp_path):
    fixed, _, start = fixed_point(tmp_path, 9999, per_site=Guarantee(epsilon=1, clip=0.3))
    for seed in range(20):
        update = [np.random.default_rng(seed).normal(size=9999).astype("f4").tobytes()]
        [words] = fixed.encode(start, update, 1, [])
        assert 0.9999 < np.linalg.norm(np.frombuffer(words, np.int32) / 2**30) <= 1
