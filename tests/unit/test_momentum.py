"""The momentum and pace of stride-plus, with both of its halves joined in memory."""

import numpy as np
import pytest
import torch

from fedstride.common.algorithm import Block, GlobalRound, LocalRound
from fedstride.coordinator.aggregation import stride_plus
from fedstride.coordinator.aggregation.projection import Projection, cosines
from fedstride.worker.stride_plus import StridePlus
from fedstride.worker.training.step import PlainSGD


def one_step(number, gap, gradient, numbers, start, anchor):
    """A worker's update, after one step at a rate of 1."""
    w = torch.tensor(start, dtype=torch.float64)
    held = {} if anchor is None else {"anchor": [w.new_tensor(anchor)]}
    local = LocalRound(number, 1, 1, gap, numbers, [w], [False], held.get, None, PlainSGD([w], 1))
    worker = StridePlus(0.85, precondition=True)
    worker.begin(local)
    w -= local.pace * gradient
    worker.after_step(local)
    return w.item()


class Coordinator:
    def __init__(self, width=1):
        self.numbers, self.kept_arrays, self.start = {}, {}, np.zeros(width)
        self.kept = {"lead": np.zeros(width)}

    def close(self, mean, turnout=1):
        algorithm, closing = stride_plus.StridePlus(0.85, True), GlobalRound(1, 1, [], 8, turnout)
        algorithm.numbers, algorithm.kept_arrays = self.numbers, self.kept_arrays
        algorithm.prepare(closing)
        self.kept = {name: self.kept.get(name, 0 * self.start) for name in algorithm.keeps}
        self.start = algorithm.combine(Block(closing, self.start, np.array(mean), list, self.kept))
        algorithm.conclude(closing)
        self.numbers, self.kept_arrays = algorithm.numbers, algorithm.kept_arrays


def momenta(moves):
    """The workers' momentum after each of these moves."""
    coordinator, found = Coordinator(len(moves[0])), []
    for move in moves:
        coordinator.close(coordinator.start + move)
        found.append(coordinator.numbers["momentum"])
    return found


@pytest.mark.parametrize("gap", [1, 3])
def test_a_workers_round_by_hand(gap):
    # In round 31 the pace is 1/4, so v = 10 + 1.
    found = one_step(31, gap, -4, {"momentum": 0.6}, start=10, anchor=2)
    assert found == pytest.approx(11 + 0.6 / gap * (11 - 2))


@pytest.mark.parametrize(
    ("number", "alignment", "pace"),
    [(1, 0, 0.5), (31, 0.25, 0.25), (31, 0.425, 0.625), (31, 0.9, 1), (1000, -1, 0.15)],
)
def test_the_pace_cools_unless_the_gradients_keep_pointing_on(number, alignment, pace):
    numbers = {"alignment": alignment, "momentum": 0.85}
    assert one_step(number, 0, -1, numbers, 0, None) == pytest.approx(pace)


def test_the_pace_rises_again_after_a_restart():
    assert one_step(1000, 0, -1, {"momentum": 0.1, "ahead": 0.1}, 0, None) == pytest.approx(0.4)


def test_the_momentum_ramps_up_to_the_jobs():
    found = momenta([[1.0, 0.0]] * 30)
    assert [*found[:4], found[-1]] == pytest.approx([1 / 5, 2 / 6, 3 / 7, 4 / 8, 0.85])


def test_globals_that_circle_restart_it_ever_more_slowly():
    # Each move turns by 40 degrees, so the fourth after a start is at 120 from the first.
    angles = np.radians(40 * np.arange(9))
    found = momenta(np.stack([np.cos(angles), np.sin(angles)], 1))
    assert found == pytest.approx([1 / 5, 2 / 6, 3 / 7, 0, 1 / 17, 2 / 18, 0, 1 / 65, 2 / 66])


def test_the_ramp_stays_finite():
    assert momenta([[1.0], [-1.0]] * 300 + [[-1.0]])[-1] == pytest.approx(1 / 257)


@pytest.mark.parametrize(("last", "momentum"), [([0, 0, 0, 2], 0), ([0, 0, 2, 0], 0.5)])
def test_a_move_that_grows_restarts_it_only_if_it_overshoots(last, momentum):
    assert momenta([*np.eye(4)[:3], last])[-1] == momentum


def test_a_look_ahead_that_outlasts_a_restart_is_not_taken_for_alignment():
    coordinator = Coordinator(2)
    for added in ([1, 0], [-3, 0]):  # the second turns back
        coordinator.close(coordinator.start + added, turnout=0.1)
    assert (coordinator.numbers["age"], coordinator.numbers["ahead"]) == (0, pytest.approx(0.3))
    coordinator.numbers["alignment"] = 0
    coordinator.close(coordinator.start + np.array([0, 1]), turnout=0.1)
    assert coordinator.numbers["alignment"] == pytest.approx(0)


def test_the_pace_backs_off_while_the_moves_overshoot_and_then_recovers():
    # Twice the gradients take back some of the momentum, and then they push on.
    coordinator, found = Coordinator(), []
    for move in [1, 0.1, 0.01, *[1] * 6]:
        coordinator.close(coordinator.start + move)
        found.append(coordinator.numbers["backoff"])
    assert [*found[:3], found[-1]] == pytest.approx([1, np.exp(-1), 0.3, 1])
    assert one_step(1, 0, -1, {"backoff": 0.3}, 0, None) == pytest.approx(0.15)


def test_the_alignment_rises_by_steps():
    coordinator, found = Coordinator(), []
    for _ in range(4):
        coordinator.close(coordinator.start + 1)
        found.append(coordinator.numbers["alignment"])
    assert found == pytest.approx([0, 0.4, 0.8, 1])


def test_a_round_with_every_site_keeps_no_copy_of_the_model():
    coordinator = Coordinator()
    for turnout, kept in [(1, []), (0.5, ["lead"]), (1, ["lead"]), (1, [])]:
        coordinator.close(coordinator.start + 1, turnout)
        assert list(coordinator.kept) == kept


def speed(present):
    """The move a round in the end, on a slope of 1. `present(dice, number)` says who takes part."""
    dice, coordinator, held, history = np.random.default_rng(0), Coordinator(), {}, [0.0]
    for number in range(1, 200):
        updates, numbers = [], coordinator.numbers | {"alignment": 0, "backoff": 1}
        for index in present(dice, number):
            last, anchor = held.get(index, (number, None))
            held[index] = number, history[-1]
            updates.append(one_step(1000, number - last, -1, numbers, history[-1], anchor))
        coordinator.close([np.mean(updates)], len(updates) / 8)
        history.append(coordinator.start.item())
    return (history[-1] - history[-49]) / 48


def test_the_two_momenta_add_up_to_the_jobs():
    # A step of 0.15 * (1 + beta), over 1 - 0.85. Here beta is the workers' momentum / gap.
    assert speed(lambda dice, number: range(8)) == pytest.approx(1 + 0.85)
    assert speed(lambda dice, number: range(4)) == pytest.approx(1 + 0.85 / 2)
    assert speed(lambda dice, number: [number % 8]) == pytest.approx(1 + 0.85 / 8 / 8)


def test_no_irregular_turnout_makes_them_add_up_to_more():
    assert 0 < speed(lambda dice, number: range(8 if number % 2 else 2)) < 1.85
    assert 1 < speed(lambda dice, number: dice.permutation(8)[:4]) < 1.85
    assert 1 < speed(lambda dice, number: dice.permutation(8)[: dice.integers(5, 9)]) < 1.85


def test_the_projection_keeps_the_angles_of_moves_that_are_far_from_random():
    def projected(matrix):
        projection = Projection()
        for block in np.array_split(matrix.ravel(), 5):
            projection.add(block)
        return projection.totals

    rows, columns = np.random.default_rng(0).normal(size=(2, 2, 1024))
    first, other = np.outer(rows[0], columns[0]), np.outer(rows[1], columns[0])
    others = np.stack([projected(each) for each in (other, other - first, 0 * first)])
    assert cosines(projected(first), others) == pytest.approx([0, -(0.5**0.5), 0], abs=0.1)
