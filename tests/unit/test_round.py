"""The round's state machine, with no I/O: scripts first, then random interleavings."""

import random
from collections import Counter

import pytest

from fedstride.common.job.schema import Workers
from fedstride.coordinator.rounds.roster import Roster
from fedstride.coordinator.rounds.round import Close, Halt, Round, Wait
from fedstride.proto import federation_pb2 as pb

UPDATE = pb.Update(examples=1)


def opened(names="abcd", number=1, seed=0, **rules):
    roster = Roster(lease=30)
    for index, name in enumerate(names):
        roster.join(name, index, now=0)
    round_ = Round(number, Workers(count=len(names), **rules), seed, roster)
    round_.advance(0)
    return round_, roster


def deliver(round_, names):
    for name in names:
        round_.accept(name, UPDATE)


def test_a_slow_worker_is_waited_for_while_it_is_alive():
    round_, roster = opened()
    deliver(round_, "abc")
    roster.hear("d", 990)
    assert round_.advance(1020) == Wait("round 1 is waiting for updates from d")
    assert round_.advance(1020.1) == Close()
    assert round_.unanswered == ["d"] and not round_.wants("d")


def test_the_deadline_ends_the_wait_only_with_a_quorum():
    round_, _ = opened(deadline=10)
    deliver(round_, "ab")
    reason = round_.advance(11).reason
    assert "has 2 of the 3 updates it needs" in reason and "c (past the deadline)" in reason
    deliver(round_, "c")
    assert round_.advance(12) == Close()


def test_a_replacement_is_drawn_under_a_new_attempt():
    round_, roster = opened("abcdef", per_round=3)
    first, second, third = round_.seats
    roster.leave(first, "stopped")
    assert round_.advance(1) and len(round_.seats) == 3  # two can still make the quorum
    round_.reject(second, "NaN")
    round_.advance(2)
    replacement = roster.ranked("abcdef", 0, 1)[3]
    assert round_.seats[replacement].attempt == 2
    deliver(round_, [third, replacement])
    assert round_.advance(3) == Close()


def test_no_one_is_replaced_when_the_quorum_is_everyone_chosen():
    round_, roster = opened(per_round=2, quorum=2)
    up, down = round_.seats
    deliver(round_, [up])
    for name in set("abcd") - {down}:
        roster.hear(name, 100)
    assert f"waiting for {down} (silent for over 30 s)" in round_.advance(100).reason
    assert list(round_.seats) == [up, down]


def test_a_revoked_workers_seat_is_refilled_and_its_update_dropped():
    round_, roster = opened(per_round=2, quorum=2)
    revoked = next(iter(round_.seats))
    deliver(round_, [revoked])
    roster.remove(revoked)
    round_.advance(1)
    assert len(round_.seats) == 2 and revoked not in round_.seats and not round_.accepted


def test_a_quorum_out_of_reach_halts():
    round_, _ = opened("ab")
    round_.reject("a", "tensor w holds NaN")
    deliver(round_, "b")
    assert round_.advance(1) == Halt(
        "round 1 has 1 of the 2 updates it needs and can never get the rest. "
        "Rejected: a (tensor w holds NaN)"
    )


@pytest.mark.parametrize("now", [1, 11], ids=["in time", "late"])
def test_an_answer_costs_no_look_at_every_other_seat(now, monkeypatch):
    round_, roster = opened(
        [f"w{index}" for index in range(400)], per_round=200, quorum=200, deadline=10
    )
    looks, absence = [], roster.absence
    monkeypatch.setattr(roster, "absence", lambda *given: looks.append(1) or absence(*given))
    for name in list(round_.seats):
        assert isinstance(round_.advance(now), Wait)
        round_.accept(name, UPDATE)
    assert round_.advance(now) == Close()
    assert len(looks) < 10 * 200  # a reason names eight; a look at each would make 100 * 200


def test_the_draw_is_fair_and_follows_the_seed():
    def draws(seed):
        return [set(opened("abcdef", t, seed, per_round=2)[0].seats) for t in range(900)]

    counts = Counter(name for drawn in draws(0) for name in drawn)
    assert all(abs(counts[name] - 300) < 57 for name in "abcdef")  # four standard deviations
    assert draws(0) == draws(0) != draws(1)


class World:
    """Random events against a run's rounds, with the invariants checked after each."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        count = self.random.randint(1, 6)
        per_round = self.random.choice([None, self.random.randint(1, count)])
        quorum = self.random.choice([None, self.random.randint(1, per_round or count)])
        deadline = self.random.choice([None, 20.0])
        self.rules = Workers(count=count, per_round=per_round, quorum=quorum, deadline=deadline)
        self.seed, self.now, self.number, self.joined = seed, 0.0, 1, count
        self.members = {f"w{index}": index for index in range(count)}
        self.outcomes = Counter()
        self.restart()

    def restart(self):
        self.roster, self.heard = Roster(lease=30), dict.fromkeys(self.members, self.now)
        for name, index in self.members.items():
            self.roster.join(name, index, self.now)
        self.open()

    def open(self):
        self.round = Round(self.number, self.rules, self.seed, self.roster)
        self.answers, self.membership_changed = {}, False
        ranked = self.roster.ranked(self.members, self.seed, self.number)
        fresh = set(ranked[: self.rules.per_round])  # whoever is down just now
        self.round.advance(self.now)
        assert {n for n, seat in self.round.seats.items() if seat.attempt == 1} == fresh
        self.first_draw = fresh

    def alive(self, name):
        return self.now - self.heard[name] <= 30

    def beat(self, name):
        self.roster.hear(name, self.now)
        self.heard[name] = self.now

    def answer(self, name, is_good):
        assert self.round.wants(name) == (name in self.round.seats and name not in self.answers)
        if self.round.wants(name):
            self.answers[name] = is_good
            self.round.accept(name, UPDATE) if is_good else self.round.reject(name, "bad")

    def step(self):
        name = self.random.choice(sorted(self.members))
        events = {"good": 40, "bad": 3, "beat": 15, "leave": 5, "time": 15, "restart": 3}
        events |= {"join": 2, "revoke": 1}
        [event] = self.random.choices(list(events), events.values())
        if event in ("good", "bad"):
            self.answer(name, event == "good")
        elif event == "beat":
            self.beat(name)
        elif event == "leave":
            self.roster.leave(name, "stopped")
            self.heard[name] = float("-inf")
        elif event == "time":
            self.now += self.random.choice([1, 10, 31])
        elif event == "restart":
            self.restart()
        elif event == "join":
            name = f"w{self.joined}"
            self.members[name] = self.joined
            self.roster.join(name, self.joined, self.now)
            self.heard[name], self.membership_changed = self.now, True
            self.joined += 1
        elif len(self.members) > 1:
            self.roster.remove(name)
            del self.members[name]
            self.answers.pop(name, None)
            self.membership_changed = True
        self.check(self.round.advance(self.now))

    def check(self, decision):
        round_, rules = self.round, self.rules
        good = {name for name, is_good in self.answers.items() if is_good}
        assert set(round_.accepted) == good
        assert set(round_.rejected) == set(self.answers) - good
        assert set(self.answers) <= set(round_.seats) <= set(self.members)
        assert self.first_draw & set(self.members) <= set(round_.seats)
        if rules.quorum and rules.quorum == rules.per_round and not self.membership_changed:
            assert set(round_.seats) == self.first_draw
        quorum = rules.quorum or (rules.per_round or len(round_.seats)) // 2 + 1
        awaited = [
            name
            for name, seat in round_.seats.items()
            if name not in self.answers
            and self.alive(name)
            and self.now - seat.since <= (rules.deadline or float("inf"))
        ]
        assert isinstance(decision, Close) == (len(good) >= quorum and not awaited)
        self.outcomes[type(decision)] += 1
        self.outcomes["redrawn"] += any(seat.attempt > 1 for seat in round_.seats.values())
        if isinstance(decision, Wait):
            assert "waiting for" in decision.reason
            return
        if isinstance(decision, Halt):
            assert round_.rejected and len(round_.seats) - len(round_.rejected) < quorum
        assert not any(map(round_.wants, self.members))
        self.number += isinstance(decision, Close)
        self.open()

    def heal(self):
        """Once enough workers are up and answering, the round always ends."""
        if len(self.members) < self.rules.count:
            return
        before = self.outcomes[Close] + self.outcomes[Halt]
        for _ in range(len(self.members) + 1):
            for name in self.members:
                self.beat(name)
                self.answer(name, True)
            self.check(self.round.advance(self.now))
        assert self.outcomes[Close] + self.outcomes[Halt] > before


@pytest.mark.parametrize("first_seed", range(0, 4000, 1000))
def test_invariants_hold_in_any_interleaving(first_seed):
    outcomes = Counter()
    for seed in range(first_seed, first_seed + 1000):
        world = World(seed)
        for _ in range(60):
            world.step()
        world.heal()
        outcomes += world.outcomes
    assert min(outcomes[kind] for kind in (Wait, Close, Halt, "redrawn")) > 100
