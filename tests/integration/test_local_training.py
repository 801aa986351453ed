"""A site trains as its task says: on all of its data in turn, and with any optimiser."""

import random
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.support import points
from tests.support.faults import die
from tests.support.federation import Federation
from tests.support.tasks import Line


class Digits(IterableDataset):
    def __init__(self, is_shuffled):
        self.is_shuffled = is_shuffled

    def __len__(self):
        return 5

    def __iter__(self):
        return iter(random.sample(range(1, 6), 5) if self.is_shuffled else range(1, 6))


class Writer(Line):
    """Appends each example, a digit from 1 to 5, to the number in a buffer."""

    def __init__(self, kind):
        self.kind = kind

    def model(self):
        model = nn.ParameterDict({"w": torch.zeros(1)})
        model.register_buffer("seen", torch.tensor(0))
        return model

    def train_data(self, site):
        if self.kind in ("stream", "shuffled stream"):
            return Digits(self.kind != "stream")
        return DataLoader(range(1, 6), 1, num_workers=int(self.kind == "processes"))

    def loss(self, model, batch):
        model.seen.mul_(10).add_(batch[0])
        return model["w"].sum() * 0 + 1


def writer(fed, kind):
    fed.job("Line", 4, 1, options={"kind": kind}, local={"steps": 3, "batch_size": 1})
    return f"--set=task={__file__}:Writer"


@pytest.mark.parametrize("kind", ["loader", "processes", "stream"])
def test_unshuffled_data_goes_on_where_it_stopped_across_a_crash(fed, kind):
    coordinator, fed.task = fed.coordinator(writer(fed, kind)), f"{__file__}:Writer"
    doomed = fed.worker("site-0", setup=die(points.before_upload, 3))
    assert doomed.wait() == -signal.SIGKILL
    for process in (fed.worker("site-0"), coordinator):
        process.succeeds()
    assert fed.model()["seen"].item() == 123_451_234_512


def test_a_stream_that_shuffles_gives_the_same_batches_after_a_restart(fed, tmp_path):
    with Federation(tmp_path / "calm") as calm:
        calm.simulate(writer(calm, "shuffled stream")).succeeds()
    task = writer(fed, "shuffled stream")
    for rounds in (1, 4):
        fed.run(task, f"--set=rounds={rounds}").succeeds()
    seen = str(fed.model()["seen"].item())
    assert sorted(seen[:5]) == sorted(seen[5:10]) == list("12345") and seen[:5] != seen[5:10]
    assert fed.digest() == calm.digest()


class Midpoint(torch.optim.SGD):
    """Steps by the gradient at the middle of a plain step."""

    @torch.no_grad()
    def step(self, closure=None):
        assert closure
        [w], lr = self.param_groups[0]["params"], self.param_groups[0]["lr"]
        start = w.clone()
        w -= lr / 2 * w.grad
        torch.enable_grad()(closure)()
        w.copy_(start - lr * w.grad)


class WithClosure(Line):
    def optimizer(self, parameters, lr):
        return Midpoint(parameters, lr)


def test_an_optimiser_that_wants_a_closure(fed):
    # Towards 4 at a rate of 2 and a pace of 1/2, each step goes half of the way.
    fed.job("Line", 1, 1, local={"steps": 2, "lr": 2})
    fed.simulate(f"--set=task={__file__}:WithClosure").succeeds()
    assert fed.model()["w"].item() == 3


@pytest.mark.parametrize("loss", ["revoked", "lost its disk"])
def test_scaffold_forgets_what_a_site_no_longer_holds(fed, loss):
    options = {"targets": [4, 8, 60]}
    sections = {"local": {"lr": 0.3, "steps": 2}, "workers": {"quorum": 2}}
    fed.job("Line", 2, 3, options=options, algorithm={"name": "scaffold"}, **sections)
    for process in (fed.coordinator(), *fed.workers()):
        process.succeeds()
    if loss == "revoked":
        fed.admin("revoke", "site-2").succeeds()
    for path in (fed.folder / "site-2/globals").iterdir():
        path.unlink()
    coordinator = fed.coordinator("--set=rounds=40")
    fed.workers(2 if loss == "revoked" else 3)
    coordinator.succeeds()
    assert fed.model()["w"].item() == pytest.approx(6 if loss == "revoked" else 24, abs=1e-6)
