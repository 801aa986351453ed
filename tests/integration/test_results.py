"""Each figure beside a published model is checked against one computed from that model."""

import json

import pytest
import torch
from safetensors import safe_open
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import fedstride
from fedstride.common.training.batches import Batches
from fedstride.common.training.evaluation import evaluate
from fedstride.worker.training.losses import Losses
from tests.support import points, reference
from tests.support.faults import die
from tests.support.reference import STRIDE
from tests.support.scripts import CPU, Point, climb, weights_job
from tests.support.tasks import Line


def metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


@pytest.mark.parametrize("command", ["run", "simulate"])
def test_the_scores_are_the_published_models_after_an_early_stop(fed, command):
    sections = {"algorithm": {"name": "stride-plus"}, "stop": {"target": 19.0}}
    fed.job("TestedBowl", 50, 4, workers={"per_round": 2}, **sections)
    getattr(fed, command)().succeeds()
    w = fed.model()["w"].tolist()
    loss = pytest.approx(sum((i + 1) * reference.loss(w, i) for i in range(4)) / 10)
    sites, last = [f"site-{i}" for i in range(4)], fed.lines()[-1]
    expected = {"round": last["round"], "sites": sites, "test": {"loss": loss}, "holdout": {}}
    final = json.loads((fed.state / "scores.json").read_text())
    assert {key: final[key] for key in expected} == expected
    assert final["by_site"]["site-3"]["test"]["loss"] == pytest.approx(reference.loss(w, 3))
    assert last["round"] < 50 and last["test"]["loss"] == loss and last["test"]["loss"] <= 19


def test_a_model_file_says_its_round_and_roles_and_status_says_when_it_is_old(fed):
    fed.job("Spoiled", 1, 1, options={"how": "nan"}).simulate().succeeds()
    found = metadata(fed.state / "model.safetensors")
    assert found["fedstride.round"] == "1"
    roles = {names[0]: role for names, role in json.loads(found["fedstride.tensors"])}
    assert roles == {"w": "trainable", "b": "buffer", "still": "frozen"}
    assert (fed.status().model, fed.status().stale_model) == (1, "")
    crash = die(points.before_publishing)
    assert fed.simulate("--set=rounds=2", setup=crash).wait() < 0
    old = "model.safetensors is of round 1, and so older than the run"
    assert old in fed.admin("status").succeeds().stdout
    fed.simulate("--set=rounds=2", "--set=seed=1").fails("seed is 1", old)


class Overshoot(Line):
    """From its third round on, the rate is far too high."""

    rounds = 0

    def optimizer(self, parameters, lr):
        self.rounds += 1
        return torch.optim.SGD(parameters, lr if self.rounds < 3 else 100)


@pytest.mark.parametrize("masked", [False, True])
def test_a_blow_up_in_the_last_round_is_found_with_no_test_data(fed, masked):
    privacy = {"secure_aggregation": True, "range": 1000} if masked else {}
    fed.job("Line", 3, 2, local={"lr": 0.5}, algorithm={"name": "fedavg"}, privacy=privacy)
    run = fed.run(f"--set=task={__file__}:Overshoot")
    run.fails("round 3 is ruined: the training loss", "last good model, from round 2")
    assert fed.model()["w"].item() == pytest.approx(4.5)
    assert json.loads((fed.state / "scores.json").read_text())["round"] == 2


def test_noise_that_must_swamp_the_model_is_refused_unless_holdout_data_can_judge(fed):
    fed.job("Bowl", 15, 3, options={"width": 1000}, privacy={"per_site.epsilon": 0.5})
    fed.simulate().fails("will swamp the model", "privacy.per_example")
    assert not fed.lines()
    run = fed.simulate(f"--set=task={fed.task.replace(':', ':Scored')}").fails("The run stopped")
    assert run.stderr.index("will swamp") < run.stderr.index("round 1/")


@pytest.mark.parametrize("kind", ["per_site", "per_example"])
def test_the_epsilon_shown_is_the_one_that_was_spent(fed, kind):
    fed.job("Flat", 2, 2, options={"width": 4}, privacy={f"{kind}.epsilon": 50})
    fed.simulate("--processes=1").succeeds()
    fed.simulate(f"--set=privacy.{kind}.epsilon=0.5").fails("is 0.5, but that run has spent")
    fed.simulate(f"--set=privacy.{kind}.epsilon=900").succeeds()
    first, second = (line["epsilon"] for line in fed.lines())
    assert first < 49.5 < second <= 50
    assert json.loads((fed.state / "scores.json").read_text())["epsilon"] == second
    fed.command("report", fed.state, "--out", "page.html").succeeds()
    page = (fed.folder / "page.html").read_text()
    assert f"ε = {second:.3g}" in page and ">900" not in page


def test_a_script_that_missed_an_extension_gets_the_real_final_model(fed):
    weights_job(fed, Point(), 1, 2, workers={"quorum": 1, "lease": 1.5}, algorithm=STRIDE)
    fed.task = f"{__file__}:Climb"
    coordinator, other = fed.coordinator(), fed.worker("other", "--stay")
    assert climb(fed)[-1] == 1
    coordinator.succeeds()
    fed.coordinator("--set=rounds=3").succeeds()
    other.kill()
    fed.coordinator("--set=rounds=3", "--set=workers.lease=30")
    assert climb(fed) == [fed.model()["w"].item()] == [pytest.approx(7.48)]


class Climb(Line):
    def model(self):
        return Point()

    def optimizer(self, parameters, lr):
        return torch.optim.SGD(parameters, 1.0)

    def loss(self, model, batch):
        return model()


class Values(fedstride.Task):
    model = train_data = None

    def metrics(self, model, batch):
        return {"mean": batch["values"].mean(), "count": 1}


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        return iter(self.values)


def time_first(examples):
    return {"times": torch.zeros(7), "values": torch.tensor(examples)}


@pytest.mark.parametrize("kind", [list, Stream])
def test_a_batch_weighs_its_examples_and_a_nan_batch_nothing(kind):
    loader = DataLoader(kind([1.0, 1.0, torch.nan, 5.0, 7.0]), 2, collate_fn=time_first)
    scores = evaluate(Values(), nn.Identity(), Batches(loader, 32, CPU).counted())
    assert scores == ({"count": 1, "mean": (1 + 1 + 7) / 3}, 5, {"mean": 3}, None)


def test_a_nan_loss_is_left_out_with_its_examples():
    losses = Losses()
    for loss, examples in ((torch.nan, 50), (1.0, 3), (5.0, 1)):
        losses.add(torch.tensor(loss), examples)
    assert (losses.first, losses.mean()) == (1, 2)


class Gappy(Line):
    def test_data(self, site):
        return TensorDataset(torch.tensor([[1.0, torch.nan, torch.nan], [4.0, 4.0]][site.index]))

    def metrics(self, model, batch):
        return {"dice": batch[0].mean()}


def test_sites_are_pooled_by_the_examples_that_were_scored(fed):
    fed.job("Line", 1, 2, local={"batch_size": 1})
    fed.simulate("--processes=1", f"--set=task={__file__}:Gappy").succeeds()
    assert fed.lines()[0]["test"] == {"dice": (1 + 4 + 4) / 3}


def test_status_after_a_kill_is_of_the_last_commit(fed):
    doomed = fed.job("Bowl", 50, 1).coordinator(setup=die(points.after_commit, 30))
    fed.workers()
    assert doomed.wait() < 0
    status = fed.status()
    assert (status.round, status.latest.round, status.workers[0].last_counted) == (30, 30, 30)


def test_noise_per_example_that_swamps_the_model_is_no_success(fed):
    fed.job("Net", 3, 2, local={"steps": 5, "lr": 1}, privacy={"per_example.epsilon": 0.05})
    run = fed.simulate("--processes=1", f"--set=task={__file__}:Wide")
    run.fails("site-0: the noise of privacy.per_example will swamp", "the noise has swamped it")
    assert metadata(fed.state / "model.safetensors")["fedstride.round"] == "0"


class Wide(fedstride.Task):
    def model(self):
        return nn.Linear(100, 2)

    def train_data(self, site):
        return TensorDataset(inputs := torch.randn(64, 100), (inputs[:, 0] > 0).long())


def test_a_batch_sampler_of_a_users_own_gives_the_sites_size():
    assert Batches(DataLoader(range(99), batch_sampler=[[1, 2], [3]]), 32, CPU).examples == 3


def test_the_reports_best_is_the_runs_own(fed):
    fed.job("TestedBowl", 12, 4, workers={"per_round": 1}, local={"lr": 0.02}, algorithm=STRIDE)
    fed.simulate().succeeds()
    best, losses = fed.status().best, [line["test"]["loss"] for line in fed.lines()]
    assert losses.index(min(losses)) + 1 != best  # an easy site's
    fed.command("report", fed.state, "--out", "page.html").succeeds()
    assert f", at round {best}</small>" in (fed.folder / "page.html").read_text()
