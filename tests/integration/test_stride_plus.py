"""stride-plus as a script or a task meets it: its schedule, Adam, and a game of two players."""

import math

import pytest
import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import TensorDataset

import fedstride
from tests.support.scripts import Point, climber, site, weights_job

PLUS = {"average": False}
SECOND_PACE = 0.5 / math.sqrt(1.1)


def test_two_rounds_by_hand(fed):
    # Sites pull w from 0 towards 4 and 8. At half of the rate 1, the mean goes to 3. In round 2
    # the momentum is 1/5.
    fed.job("Line", 2, 2, local={"lr": 1, "steps": 1}, algorithm=PLUS).run().succeeds()
    assert fed.model()["w"].item() == pytest.approx((3 + 3 * SECOND_PACE) * 1.2, abs=1e-12)
    assert {(line["bytes_up"], line["bytes_down"]) for line in fed.lines()} == {(16, 16)}


def test_a_scripts_optimiser_is_slowed_for_its_step_alone(fed):
    weights_job(fed, Point(), 2, algorithm=PLUS).coordinator()
    model, optimizer, step = climber()
    for _ in fedstride.join(model, optimizer, examples=1, steps=1, **site(fed)):
        step()
        assert optimizer.param_groups[0]["lr"] == 1
    assert model.w.item() == pytest.approx((0.5 + SECOND_PACE) * 1.2)


@pytest.mark.parametrize("number", [float, torch.tensor])
def test_adam_steps_without_its_first_moment(fed, number):
    weights_job(fed, Point(), 1).coordinator()
    model, betas = Point(), (number(0.9), number(0.999))
    optimizer = torch.optim.Adam(model.parameters(), 1.0, betas)
    for _ in fedstride.join(model, optimizer, examples=1, steps=2, **site(fed)):
        for slope in (3, -1):
            optimizer.zero_grad()
            (model() * slope).backward()
            optimizer.step()
            assert optimizer.param_groups[0]["betas"] == betas
    # The second step follows its own gradient, over the root of (0.99 * 9 + 1) / 1.99.
    assert model.w.item() == pytest.approx(0.5 - 0.5 / math.sqrt(9.91 / 1.99), rel=1e-5)


def test_a_generator_settles_on_the_data_in_spite_of_its_discriminator(fed):
    torch.manual_seed(0)
    maker, judge = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 1))
    model = nn.ModuleList([maker, judge])
    weights_job(fed, model, 60).coordinator()
    making, judging = (torch.optim.Adam(each.parameters(), 0.01, (0.5, 0.99)) for each in model)
    for round_ in fedstride.join(model, making, examples=1, steps=8, **site(fed)):
        torch.manual_seed(round_.seed)
        for _ in range(8):
            real, fake = 2 + 0.3 * torch.randn(32, 2), maker(torch.randn(32, 2))
            judging.zero_grad()
            (softplus(-judge(real)) + softplus(judge(fake.detach()))).mean().backward()
            judging.step()
            making.zero_grad()
            softplus(-judge(fake)).mean().backward()
            making.step()
    assert (maker.bias - 2).norm() < 0.4


class Steepening(fedstride.Task):
    """Under Adam, with a slope of 1 in round 1 and of 3 in round 2."""

    def model(self):
        return Point()

    def begin_round(self, model, number, rounds):
        self.slope = 2 * number - 1

    def optimizer(self, parameters, lr):
        return torch.optim.Adam(parameters, lr)

    def train_data(self, site):
        return TensorDataset(torch.zeros(1))

    def loss(self, model, batch):
        return model() * self.slope


@pytest.mark.parametrize(("keep", "step"), [(None, 3 / math.sqrt(9.99 / 1.99)), (False, 1)])
def test_a_task_keeps_adams_second_moment_unless_the_job_forbids_it(fed, keep, step):
    fed.tasks, local = __file__, {"lr": 1, "keep_optimizer": keep}
    fed.job("Steepening", 2, 1, local=local, algorithm=PLUS).run().succeeds()
    assert fed.model()["w"].item() == pytest.approx((0.5 + SECOND_PACE * step) * 1.2)
