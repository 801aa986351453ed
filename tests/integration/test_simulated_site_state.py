"""What a site keeps outside the state dict stays its own under `simulate`."""

import copy
import itertools
import random
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedstride
from fedstride.simulator import site_runner, site_state
from fedstride.simulator.pool import InlinePool
from tests.support.faults import override
from tests.support.federation import Federation

FEW_IN_MEMORY = override(site_runner, "SITES_IN_MEMORY", 1)
REMEDIES = "local.personal", "fedstride run"


@dataclass(slots=True)
class Scaler:
    mean: float = 0.0


class Plain(fedstride.Task):
    def __init__(self):
        self.rows, self.cache = torch.randn(40_000, 4), {}
        self.names = [{"row": index} for index in range(2000)]

    def model(self):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
        model.register_buffer("mask", torch.ones(200, 200), persistent=False)
        model.register_buffer("steps", torch.zeros(()))
        return model

    def train_data(self, site):
        self.site = site
        self.cache.setdefault("shift", site.index)
        inputs = self.rows[8 * site.index :][:8] + self.cache["shift"]
        return TensorDataset(inputs, inputs[:, :3].argmax(1))

    def test_data(self, site):
        return self.train_data(site)

    def begin_round(self, model, number, rounds):
        self.begin(model, number)

    def begin(self, model, number):
        model.steps = model.steps + 1  # a new tensor, but of the state dict


class Keeping(Plain):
    """Every kind of state scales the loss."""

    def model(self):
        model, calls = super().model(), 0
        for name, value in (("mean", torch.zeros(4)), ("var", torch.ones(4))):
            model[0].register_buffer(name, value, persistent=False)
        model.count, model.total, model.history = 0, torch.zeros(()), deque(maxlen=3)
        model.scaler, model.heads, model.counts = Scaler(), [nn.Linear(4, 1)], np.zeros(2)
        model.generator = torch.Generator().manual_seed(1)
        self.ema, self.seen = copy.deepcopy(model[0]), set()
        self.wide, self.late = torch.zeros(50_000), torch.zeros(50_000)
        self.head_optimizer = torch.optim.SGD(model.heads[0].parameters(), 0.01, momentum=0.5)
        self.random, self.numpy = random.Random(1), np.random.default_rng(1)

        def count():
            nonlocal calls
            return (calls := calls + 1)

        self.count = count
        return model

    def begin(self, model, number):
        super().begin(model, number)
        self.wide.data += self.site.index + 1  # which leaves no trace in its version
        if number > 2:
            self.late += 1
        if number == 2 and self.site.index == 1:
            model[2].bias.requires_grad = False
        if number == 3 and self.site.index == 2:
            model.register_buffer("extra", torch.ones(()), persistent=False)

    def loss(self, model, batch):
        if not model.training:
            return super().loss(model, batch)
        inputs, mean = batch[0], float(batch[0].mean())
        nn.functional.batch_norm(inputs, model[0].mean, model[0].var, training=True)
        model.count += 1
        model.total += mean
        model.history.append(mean)
        model.scaler.mean += mean
        model.counts += mean
        self.seen.add(mean)
        self.cache["sum"] = self.cache.get("sum", 0) + mean
        self.ema.bias.data.lerp_(model[0].bias.data, 0.5)
        (head := model.heads[0](inputs).square().mean()).backward()
        self.head_optimizer.step()
        kept = [
            *(model[0].mean.sum(), model.count, model.total, sum(model.history), head.detach()),
            *(model.scaler.mean, model.counts[0], len(self.seen), self.cache["sum"], self.count()),
            *(self.ema.bias.data.sum(), self.wide[-1], self.late[-1], getattr(model, "extra", 0)),
            *(torch.rand((), generator=model.generator), self.random.random(), self.numpy.random()),
        ]
        return super().loss(model, batch) * (1 + np.sin(sum(map(float, kept))) / 2)


class Counting(Plain):
    def model(self):
        self.ticket = itertools.count()
        return super().model()

    def begin(self, model, number):
        next(self.ticket)


class Late(Plain):
    def model(self):
        self.table = np.zeros(50_000)
        return super().model()

    def begin(self, model, number):
        self.table[-1] += number == 3


class Storing(Plain):
    def train_data(self, site):
        self.rounds = []
        return super().train_data(site)

    def begin(self, model, number):
        self.rounds.append(number)


def job(fed, task, count=4, **workers):
    fed.tasks = Path(__file__)
    return fed.job(task, 5, count, workers=workers)


def test_every_kind_of_state_gives_the_bytes_of_run(tmp_path):
    with Federation(tmp_path / "real") as real:
        job(real, "Keeping", per_round=3).run("--threads=1").succeeds()
    for name, processes, setup in (("one", 1, None), ("two", 2, None), ("few", 2, FEW_IN_MEMORY)):
        with Federation(tmp_path / name) as fed:
            job(fed, "Keeping", per_round=3)
            fed.simulate("--threads=1", f"--processes={processes}", setup=setup).succeeds()
        assert fed.outcome() == real.outcome(), name


def test_a_value_that_changes_and_has_no_copy_is_refused(fed):
    job(fed, "Counting").simulate("--processes=1").fails("task.ticket", *REMEDIES)


def test_a_large_value_whose_change_was_missed_is_refused_before_the_end(fed):
    never = override(site_state, "COMPARING_SHARE", 1e-12)
    job(fed, "Late").simulate("--processes=2", setup=never).fails("task.table", *REMEDIES)
    assert not (fed.state / "model.safetensors").exists()


def test_state_that_would_be_dropped_with_the_data_is_refused(fed):
    simulation = job(fed, "Storing").simulate("--processes=1", setup=FEW_IN_MEMORY)
    simulation.fails("task.rounds", *REMEDIES)


def restarting_the_runner():
    """As Ray does with a process that has died."""
    start, run = InlinePool._start_runners, InlinePool.run

    def remember(pool, run_info):
        pool.run_info = run_info

    def restart(pool, work_items):
        start(pool, pool.run_info)
        return run(pool, work_items)

    InlinePool._start_runners, InlinePool.run = remember, restart


@pytest.mark.parametrize("task", ["Plain", "Storing"])
def test_a_runner_may_be_lost_only_if_its_sites_keep_nothing(fed, task):
    simulation = job(fed, task).simulate("--processes=1", setup=restarting_the_runner)
    if task == "Plain":
        simulation.succeeds()
    else:
        simulation.fails("task.rounds", "was lost", *REMEDIES)
