"""stride-plus against rounds worked out by hand, and its stability whoever takes part."""

import math

import numpy as np
import pytest
import torch

import fedstride
from fedstride.common.algorithm import Block, GlobalRound, LocalRound
from fedstride.coordinator.aggregation import algorithms
from fedstride.worker.algorithms import StridePlus
from tests.support.scripts import Point, climber, site, weights_job

PLUS = {"name": "stride-plus", "average": False}
SECOND_PACE = 0.5 / math.sqrt(1.1)


def one_step(number, gap, gradient, numbers, start, anchor):
    """A worker's update, after one step at a rate of 1."""
    w = torch.tensor(start, dtype=torch.float64)
    held = {} if anchor is None else {"anchor": [w.new_tensor(anchor)]}
    local, worker = LocalRound(number, 1, 1, gap, numbers, [w], [False], held.get), StridePlus(0.85)
    worker.begin(local)
    w -= local.pace * gradient
    worker.after_step(local)
    return w.item()


@pytest.mark.parametrize("gap", [1, 3])
def test_a_workers_round_by_hand(gap):
    # In round 31 the pace is 1/4, so v = 10 + 1. Of the momentum, 0.25 is the coordinator's.
    found = one_step(31, gap, -4, {"ahead": 0.25}, start=10, anchor=2)
    assert found == pytest.approx(11 + 0.6 / gap * (11 - 2))


def test_two_rounds_by_hand(fed):
    # Sites pull w from 0 towards 4 and 8. At half of the rate 1, the mean goes to 3. In round 2
    # the momentum is 1/3.
    fed.job("Line", 2, 2, local={"lr": 1, "steps": 1}, algorithm=PLUS).run().succeeds()
    assert fed.model()["w"].item() == pytest.approx((3 + 3 * SECOND_PACE) * 4 / 3, abs=1e-12)
    assert {(line["bytes_up"], line["bytes_down"]) for line in fed.lines()} == {(16, 16)}


def speed(present):
    """The move a round in the end, on a slope of 1. `present(dice, number)` says who takes part."""
    dice, coordinator, held = np.random.default_rng(0), algorithms.StridePlus(0.85), {}
    coordinator.numbers, kept, history = {}, {"lead": np.zeros(1)}, [0.0]
    for number in range(1, 400):
        updates = []
        for index in present(dice, number):
            last, anchor = held.get(index, (number, None))
            held[index] = number, history[-1]
            updates.append(
                one_step(number, number - last, -1, coordinator.numbers, history[-1], anchor)
            )
        closing = GlobalRound(number, 1, [], 8, turnout=len(updates) / 8)
        block = Block(closing, np.array(history[-1:]), np.array([np.mean(updates)]), list, kept)
        history.append(coordinator.combine(block).item())
        coordinator.conclude(closing)
    return (history[-1] - history[-97]) / 96


def test_the_two_momenta_add_up_to_the_jobs():
    # A step of 0.15 * (1 + beta), over 1 - 0.85. Here beta is the workers' momentum / gap.
    assert speed(lambda dice, number: range(8)) == pytest.approx(1 + 0.85)
    assert speed(lambda dice, number: range(4)) == pytest.approx(1 + 0.85 / 2)
    assert speed(lambda dice, number: [number % 8]) == pytest.approx(1 + 0.85 / 8 / 8)


def test_no_irregular_turnout_makes_them_add_up_to_more():
    assert 0 < speed(lambda dice, number: range(8 if number % 2 else 2)) < 1.85
    assert 1 < speed(lambda dice, number: dice.permutation(8)[:4]) < 1.85
    assert 1 < speed(lambda dice, number: dice.permutation(8)[: dice.integers(5, 9)]) < 1.85


def test_a_scripts_optimiser_is_slowed_for_its_step_alone(fed):
    weights_job(fed, Point(), 2, algorithm=PLUS).coordinator()
    model, optimizer, step = climber()
    for _ in fedstride.join(model, optimizer, examples=1, steps=1, **site(fed)):
        step()
        assert optimizer.param_groups[0]["lr"] == 1
    assert model.w.item() == pytest.approx((0.5 + SECOND_PACE) * 4 / 3)
