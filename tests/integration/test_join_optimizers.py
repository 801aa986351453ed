"""Each way of stepping, joined, against the same loop with the method written out by hand."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedstride
from tests.support.reference import STRIDE
from tests.support.scripts import CLIMB, Point, climber, site, weights_job

ROUNDS, STEPS, MU = 3, 3, 0.7
INPUTS = torch.linspace(-1, 1, 12).reshape(4, 3)


class Subclassed(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Searching(torch.optim.Optimizer):
    """Gradient descent that then asks its closure for the loss alone, as a line search does."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure):
        closure()
        closure(backward=False)
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= self.param_groups[0]["lr"] * parameter.grad


class Sharp(torch.optim.Optimizer):
    """Leaves the step to another optimiser, and its own `step` is never called, as with SAM."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.base_optimizer = torch.optim.SGD(self.param_groups)

    def second_step(self):
        self.base_optimizer.step()


KINDS = {
    "lbfgs": torch.optim.LBFGS,
    "subclassed": Subclassed,
    "searching": Searching,
    "sharp": Sharp,
}


class Loop:
    """`penalty` joins the loss, and `after` follows each step that is really taken."""

    def __init__(self, model, way):
        self.model, self.way = model, way
        self.penalty, self.after = lambda: 0, lambda: None
        torch.optim.SGD(model.parameters())  # once made, this class fires hooks too
        kind = KINDS.get(way, torch.optim.Adam)
        options = {"lbfgs": {"max_iter": 2}, "fused, scaled": {"fused": True}}.get(way, {})
        self.optimizer = kind(model.parameters(), lr=0.05, **options)
        decay = 1.0 if way == "compiled" else 0.9  # each new rate would be compiled anew
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, decay)
        self.scaler = torch.amp.GradScaler("cpu", 256.0, enabled="scaled" in way)

    def backward(self, factor=1.0):
        with torch.autocast("cpu", torch.float16, enabled="scaled" in self.way):
            loss = self.model(INPUTS).float().square().mean() * factor
        loss = loss + self.penalty() * factor
        self.scaler.scale(loss).backward()
        return loss

    def closure(self, backward=True):
        if not backward:
            return self.model(INPUTS).square().mean()
        self.optimizer.zero_grad()
        return self.backward()

    def step(self, factors):
        if self.way in ("lbfgs", "searching"):
            self.optimizer.step(self.closure)
        elif self.way == "sharp":
            self.closure()
            self.optimizer.second_step()
        elif self.way == "subclassed":
            self.optimizer.step(closure=self.closure)
        else:
            self.optimizer.zero_grad()
            for factor in factors:
                self.backward(factor)
            self.scaler.step(self.optimizer)
            self.scaler.update()

    def round(self):
        for index in range(STEPS):
            if "scaled" in self.way and index == 1:
                self.step([torch.inf])
            self.step([0.25, 0.75])
            self.after()
            self.scheduler.step()


def by_hand(loop, algorithm):
    parameters, anchor = list(loop.model.parameters()), None
    beta = 1.8 ** (1 / STEPS) - 1

    @torch.no_grad()
    def accelerate():
        for v, old in zip(parameters, anchor or [], strict=False):
            v += beta * (v - old)

    def pull():
        return (
            MU / 2 * sum((w - w0).square().sum() for w, w0 in zip(parameters, start, strict=True))
        )

    if algorithm == "stride":
        loop.after = accelerate
    else:
        loop.penalty = pull
    for _ in range(ROUNDS):
        start = [each.detach().clone() for each in parameters]
        loop.round()
        anchor = start


@pytest.mark.parametrize(
    ("way", "algorithm"),
    [
        ("scaled", "stride"),
        ("fused, scaled", "stride"),
        ("fused, scaled", "fedprox"),
        ("lbfgs", "stride"),
        ("lbfgs", "fedprox"),
        ("subclassed", "stride"),
        ("subclassed", "fedprox"),
        ("searching", "fedprox"),
        ("sharp", "stride"),
        ("compiled", "stride"),
    ],
)
def test_the_algorithm_acts_once_on_each_step(fed, way, algorithm):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1))
    twin = copy.deepcopy(model)
    settings = {"name": algorithm, "mu": MU if algorithm == "fedprox" else None}
    coordinator = weights_job(fed, model, ROUNDS, algorithm=settings).coordinator()
    if way == "compiled":
        model[0] = torch.compile(model[0], backend="eager")
        model = torch.compile(model, backend="eager")
    loop = Loop(model, way)
    if way == "compiled":
        loop.optimizer.step = torch.compile(loop.optimizer.step, backend="eager")
    for round_ in fedstride.join(model, loop.optimizer, examples=4, steps=STEPS, **site(fed)):
        with torch.compiler.set_stance("fail_on_recompile" if round_.number > 1 else "default"):
            loop.round()
    coordinator.succeeds()
    by_hand(Loop(twin, way), algorithm)
    torch.testing.assert_close(fed.model(), dict(twin.state_dict()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", ["hooks", "ew"])
def test_opacus_gets_momentum_on_the_steps_that_it_does_not_skip(fed, mode):
    import opacus

    model = nn.Linear(1, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    coordinator = weights_job(fed, model, 3, algorithm=STRIDE).coordinator()
    ones = torch.ones(1, 1, dtype=torch.float64)
    model, optimizer, _ = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 1.0),
        data_loader=DataLoader(TensorDataset(ones.expand(2, 1)), 2),
        noise_multiplier=0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    seen = []
    for _ in fedstride.join(model, optimizer, examples=2, steps=1, **site(fed)):
        seen.append(next(model.parameters()).item())
        for is_skipped in (True, False):  # two halves of a batch, each gradient clipped to -1
            optimizer.zero_grad()
            (-5 * model(ones)).sum().backward()
            optimizer.signal_skip_step(is_skipped)
            optimizer.step()
    coordinator.succeeds()
    assert [*seen, fed.model()["weight"].item()] == pytest.approx(CLIMB)


def test_more_steps_than_declared_get_no_more_momentum(fed, caplog):
    weights_job(fed, Point(), 3, algorithm=STRIDE).coordinator()
    model, optimizer, step = climber()
    for _ in fedstride.join(model, optimizer, examples=1, steps=1, **site(fed)):
        for _ in range(50):
            step()
    # 50; then 51 + 0.8 * (51 - 0) + 49 = 140.8; then 141.8 + 0.8 * (141.8 - 50) + 49.
    assert model.w.item() == pytest.approx(264.24)
    assert caplog.text.count("took 50 steps, but join was told steps=1") == 1
