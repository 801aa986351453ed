"""With local.keep_optimizer, a site's optimiser goes on from its last round that counted."""

import signal
from collections import deque
from functools import partial

import pytest
import torch
from torch import nn, optim

from fedstride.common.errors import SharedError
from fedstride.worker.training.optimizer_state import OptimizerState
from tests.support import points
from tests.support.faults import die
from tests.support.federation import Federation
from tests.support.tasks import Net, Slope


class Wrapper(optim.Optimizer):
    def __init__(self, parameters, lr):
        self.base_optimizer = optim.Adam(parameters, lr)
        super().__init__(self.base_optimizer.param_groups, {})

    def step(self, closure):
        self.base_optimizer.step(closure)


def convolution(dtype=torch.float32):
    model = nn.Conv2d(2, 3, 2, dtype=dtype).to(memory_format=torch.channels_last)
    return model, torch.randn(4, 2, 3, 3, dtype=dtype)


def embedding():
    return nn.Embedding(5, 2, sparse=True), torch.tensor([1, 3, 4])


def matrix():
    return nn.Linear(3, 3, bias=False), torch.randn(4, 3)


DENSE = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop"
CASES = {
    **{name: (getattr(optim, name, None), convolution) for name in DENSE.split()},
    "Muon": (getattr(optim, "Muon", None), matrix),
    "LBFGS": (partial(optim.LBFGS, max_iter=2), matrix),
    "momentum": (partial(optim.SGD, momentum=0.9), convolution),
    "fused": (partial(optim.AdamW, fused=True), convolution),
    "bfloat16": (optim.NAdam, partial(convolution, torch.bfloat16)),  # with a float32 product
    "complex": (optim.Adam, partial(convolution, torch.complex64)),
    "SparseAdam": (optim.SparseAdam, embedding),
    "sparse momentum": (partial(optim.SGD, momentum=0.9), embedding),
    "wrapper": (Wrapper, convolution),
}


def take_step(model, inputs, optimizer):
    def closure():
        model.zero_grad()
        (loss := model(inputs).abs().square().mean()).backward()
        return loss

    optimizer.step(closure)


def handed_over(old, new, model, path):
    path.write_bytes(b"".join(OptimizerState(old, model).pack()))
    OptimizerState(new, model).restore(path)
    return new


@pytest.mark.parametrize("case", [name for name, (new, _) in CASES.items() if new])
def test_a_restored_optimiser_steps_as_one_that_never_stopped(case, tmp_path):
    (new, build), ends = CASES[case], []
    for is_restored in (False, True):
        torch.manual_seed(0)
        model, inputs = build()
        optimizer = new(model.parameters(), lr=0.05)
        for step in range(4):
            take_step(model, inputs, optimizer)
            if is_restored:
                fresh = new(model.parameters(), lr=0.05)
                optimizer = handed_over(optimizer, fresh, model, tmp_path / str(step))
        ends.append(model.state_dict())
    torch.testing.assert_close(*ends, rtol=0, atol=0)


@pytest.mark.parametrize("new", [optim.RMSprop, partial(optim.Adam, amsgrad=True)])
def test_an_optimiser_of_another_kind_starts_afresh(new, tmp_path):
    model, inputs = matrix()
    take_step(model, inputs, old := optim.Adam(model.parameters()))
    assert not handed_over(old, new(model.parameters()), model, tmp_path / "state").state


def test_state_that_only_pickle_could_store_is_refused():
    optimizer = optim.SGD((model := nn.Linear(1, 1)).parameters())
    optimizer.state[model.weight]["history"] = deque()
    with pytest.raises(SharedError, match="keep_optimizer cannot store the deque"):
        OptimizerState(optimizer, model).pack()


class Rolling(Slope):
    """From 8, at the rate 1, a site's steps add 1, 1.5, 1.75, 1.875 and so on."""

    def optimizer(self, parameters, lr):
        return optim.SGD(parameters, lr, momentum=0.5)


def rolling(fed, rounds, count=1, **workers):
    sections = {"algorithm": {"name": "fedavg"}, "options": {"dtype": "float64"}}
    fed.tasks, local = __file__, {"lr": 1, "keep_optimizer": True}
    return fed.job("Rolling", rounds, count, local=local, workers=workers, **sections)


def test_a_resumed_job_keeps_the_momentum_but_sets_the_rate_and_may_drop_the_state(fed):
    rolling(fed, 2).simulate().succeeds()
    assert fed.model()["w"].item() == 8 + 1 + 1.5
    fed.simulate("--set=rounds=3", "--set=local.lr=2").succeeds()
    assert fed.model()["w"].item() == 10.5 + 2 * 1.75
    fed.simulate("--set=rounds=4", "--set=local.keep_optimizer=false").succeeds()
    fed.simulate("--set=rounds=5").succeeds()
    assert fed.model()["w"].item() == 14 + 1 + 1


def test_a_sampled_site_goes_on_from_its_own_last_round(fed):
    rolling(fed, 8, 3, per_round=1).simulate().succeeds()
    chosen = [name for line in fed.lines() for name in line["workers"]]
    moves = [2 - 0.5 ** chosen[:number].count(name) for number, name in enumerate(chosen)]
    assert len(set(chosen)) > 1 and fed.model()["w"].item() == 8 + sum(moves)


def test_a_rollback_starts_the_optimiser_afresh(fed):
    rolling(fed, 3).simulate().succeeds()
    fed.admin("rollback", "2").succeeds()
    fed.simulate().succeeds()
    assert fed.model()["w"].item() == 10.5 + 1


def test_a_damaged_state_is_named_and_starts_afresh(fed):
    rolling(fed, 2).run().succeeds()
    for path in (fed.state / "workers").glob("*/globals/*.*"):
        path.write_bytes(path.read_bytes()[:-1])
    run = fed.run("--set=rounds=4").succeeds()
    assert "the optimizer is damaged or missing, so round 3 does without" in run.stderr
    assert fed.model()["w"].item() == 10.5 + 1 + 1.5


class Adaptive(Net):
    def optimizer(self, parameters, lr):
        return optim.AdamW(parameters, lr)


def test_killed_workers_give_the_bytes_of_a_simulation_with_every_key_set(fed, tmp_path):
    local = {"keep_optimizer": True, "schedule": "cosine", "warmup": 0.5, "clip": 0.5}
    local |= {"accumulate": 2, "batch_size": 4, "precision": "float16", "lr": 0.01}
    with Federation(tmp_path / "calm") as calm:
        for each in (calm, fed):
            each.tasks = __file__
            each.job("Adaptive", 4, 2, local=local)
        calm.simulate().succeeds()
    coordinator = fed.coordinator()
    deaths = die(points.after_saving_site_state, 2), die(points.after_upload, 3)
    doomed = [fed.worker(f"site-{index}", setup=death) for index, death in enumerate(deaths)]
    for index, worker in enumerate(doomed):
        assert worker.wait() == -signal.SIGKILL
        fed.worker(f"site-{index}")
    coordinator.succeeds()
    assert fed.digest() == calm.digest()
