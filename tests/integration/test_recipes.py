"""A job's schedule, warm-up, clipping, accumulation and precision train as plain PyTorch does."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedstride
from fedstride.common.job.schema import Local
from fedstride.common.privacy import secure_random
from fedstride.worker.training.schedule import Schedule
from tests.support import scripts
from tests.support.tasks import Line


def simulate(fed, task, rounds, local, algorithm="fedavg", **sections):
    fed.tasks = __file__
    return fed.job(
        task, rounds, 1, local=local, algorithm={"name": algorithm}, **sections
    ).simulate()


@pytest.mark.parametrize(
    ("keys", "factors"),
    [
        ({"schedule": "linear"}, [1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]),
        ({"warmup": 2}, [1 / 4, 2 / 4, 3 / 4, 1, 1, 1]),
        ({"warmup": 0.75}, [2 / 3, 1, 1, 1, 1, 1]),
        ({"schedule": "cosine", "warmup": 1.5}, [1 / 3, 2 / 3, 1, 1, 3 / 4, 1 / 4]),
    ],
)
def test_the_factors_of_three_rounds_of_two_steps(keys, factors):
    rounds = [Schedule(Local(**keys), 3, number, 2) for number in (1, 2, 3)]
    assert [each.factor(step) for each in rounds for step in (0, 1)] == pytest.approx(factors)


class Fixed(fedstride.Task):
    """Eleven examples in order, as batches of 3, 3, 3 and 2. The two layers' rates differ."""

    def model(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))

    def train_data(self, site):
        inputs = torch.arange(44.0).sin().view(11, 4)
        return DataLoader(TensorDataset(inputs, torch.arange(11) % 3), 3)

    def optimizer(self, parameters, lr):
        groups = [{"params": parameters[:2], "lr": lr / 2}, {"params": parameters[2:]}]
        return torch.optim.AdamW(groups, lr)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_one_site_trains_as_a_plain_loop(fed, precision):
    local = {"lr": 0.05, "schedule": "cosine", "warmup": 1, "clip": 0.3, "accumulate": 2}
    simulate(fed, "Fixed", 3, local | {"precision": precision, "keep_optimizer": True}).succeeds()

    model, batches = Fixed().model(), list(Fixed().train_data(None))
    optimizer = Fixed().optimizer(list(model.parameters()), 0.05)
    factors = [0.5, 1, *((1 + math.cos(math.pi * step / 4)) / 2 for step in range(5))]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factors.__getitem__)
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "float16")
    for pair, shares in [(batches[:2], (0.5, 0.5)), (batches[2:], (0.6, 0.4))] * 3:
        optimizer.zero_grad()
        for (inputs, labels), share in zip(pair, shares, strict=True):
            with torch.autocast("cpu", getattr(torch, precision), precision != "float32"):
                loss = nn.functional.cross_entropy(model(inputs), labels)
            scaler.scale(loss * share).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    torch.testing.assert_close(fed.model(), dict(model.state_dict()), rtol=0, atol=1e-6)


class Counting(Line):
    """The examples are 1 to 5. At the rate 1, a step sets w to the mean of its own."""

    def train_data(self, site):
        return DataLoader(TensorDataset(torch.arange(1.0, 6)), 2)


@pytest.mark.parametrize(
    ("local", "rounds", "w"),
    [
        ({"accumulate": 3}, 1, 3),  # and not 10 / 3, the mean of the three batches' means
        ({"accumulate": 2}, 1, 5),
        ({"accumulate": 2, "steps": 1}, 3, 2.5),  # 1 to 4, then 5 alone, then 1 to 4
    ],
)
def test_accumulated_batches_weigh_their_examples_and_stay_in_their_epoch(fed, local, rounds, w):
    simulate(fed, "Counting", rounds, local | {"lr": 1}).succeeds()
    assert fed.model()["w"].item() == pytest.approx(w)


class Steep(Line):
    """w's gradient is -3, which overflows float16 if it is scaled by 2 ** 15 or more."""

    def model(self):
        return nn.ParameterDict({"w": torch.zeros(1, 1)})

    def loss(self, model, batch):
        return (model["w"] @ torch.tensor([[-3.0]])).float().sum()


class Marking(fedstride.Algorithm):
    """Adds 10 to each step's move through the gradient, and 100 after the step."""

    def before_step(self, local):
        local.parameters[0].grad -= 10

    def after_step(self, local):
        local.parameters[0] += 100


@pytest.mark.parametrize(("clip", "move"), [(None, 113), (2, 112)])
def test_hooks_follow_unscaling_and_clipping_and_miss_a_skipped_step(fed, clip, move):
    # Two rounds are skipped, at the scales 2 ** 16 and 2 ** 15.
    local = {"lr": 1, "precision": "float16", "clip": clip}
    simulate(fed, "Steep", 3, local, f"{__file__}:Marking").succeeds()
    assert fed.model()["w"].item() == pytest.approx(move)


class Overflowing(Steep):
    """Its gradient overflows at any scale in round 1."""

    def begin_round(self, model, number, rounds):
        self.weight = 1e6 if number == 1 else 1

    def loss(self, model, batch):
        return self.weight * super().loss(model, batch)


def test_endless_overflow_is_warned_of_and_does_not_wear_the_scale_down_to_zero(fed):
    local = {"lr": 1, "precision": "float16", "steps": 200}
    process = simulate(fed, "Overflowing", 2, local).succeeds()
    assert process.stderr.count("overflow float16") == 1 and fed.model()["w"].item() == 200 * 3


class Halved(Steep):
    def model(self):
        return super().model().half()


class Searching(Steep):
    def optimizer(self, parameters, lr):
        return torch.optim.LBFGS(parameters, lr)


@pytest.mark.parametrize(
    ("task", "advice"), [("Halved", "parameters in float32"), ("Searching", "wants a closure")]
)
def test_what_float16_cannot_train_is_refused(fed, task, advice):
    process = simulate(fed, task, 1, {"precision": "float16", "steps": 3})
    assert process.wait() == 1 and advice in process.stderr


class Sparse(Line):
    """The rows' gradients are 3 and 4, each as a sum of ones."""

    def model(self):
        return nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=True)

    def loss(self, model, batch):
        return model(torch.tensor([0, 0, 0, 1, 1, 1, 1])).sum()


def test_a_sparse_gradient_is_clipped(fed):
    simulate(fed, "Sparse", 1, {"lr": 1, "clip": 1}).succeeds()
    assert fed.model()["weight"].flatten().tolist() == pytest.approx([-0.6, -0.8], abs=1e-6)


class Private(Steep):
    """Each example's gradient is -257, which bfloat16 rounds to -256."""

    def train_data(self, site):
        return TensorDataset(torch.ones(3))

    def loss(self, model, batch):
        return (model["w"] @ (-257 * batch[0][None])).float().sum()

    def optimizer(self, parameters, lr):
        return torch.optim.SGD(parameters, lr, momentum=0.5)


def _no_noise():
    secure_random.normal = lambda count: torch.zeros(count).numpy()


def test_private_steps_follow_the_schedule_the_precision_and_the_kept_momentum(fed):
    local = {"lr": 1, "schedule": "linear", "precision": "bfloat16", "keep_optimizer": True}
    privacy = {"per_example.epsilon": 100, "per_example.clip": 300}
    fed.tasks = __file__
    fed.job("Private", 2, 1, local=local, privacy=privacy, algorithm={"name": "fedavg"})
    fed.simulate(setup=_no_noise).succeeds()
    assert fed.model()["w"].item() == 256 + 0.5 * (1.5 * 256)


class Aware(Line):
    """Each round appends two digits to a buffer: its number, and the job's rounds."""

    def model(self):
        model = super().model()
        model.register_buffer("told", torch.tensor(0))
        return model

    def begin_round(self, model, number, rounds):
        model.told.mul_(100).add_(10 * number + rounds)


@pytest.mark.parametrize("command", ["run", "simulate"])
def test_a_task_learns_the_round_and_that_the_job_was_extended(fed, command):
    fed.tasks = __file__
    for rounds in (2, 3):
        getattr(fed.job("Aware", rounds, 1), command)().succeeds()
    assert fed.model()["told"].item() == 12_22_33


def test_a_script_is_told_the_rounds_and_the_scheduled_rate_which_does_not_bind_it(fed):
    model, optimizer, step = scripts.climber()
    sections = {"local": {"lr": 8, "schedule": "linear"}, "algorithm": {"name": "fedavg"}}
    coordinator, told = scripts.weights_job(fed, scripts.Point(), 2, **sections).coordinator(), []
    for round_ in fedstride.join(model, optimizer, examples=1, steps=4, **scripts.site(fed)):
        told.append((round_.rounds, round_.lr, [round_.lr_at(index) for index in range(4)]))
        for _ in range(4):
            step()
    coordinator.succeeds()
    assert told == [(2, 6, [8, 7, 6, 5]), (2, 2, [4, 3, 2, 1])] and model.w.item() == 8
