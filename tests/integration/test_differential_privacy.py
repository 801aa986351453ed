"""Statistical checks fail by chance about once in a million runs."""

import json
import math
import re
import signal

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import fedstride
from fedstride.common.job.schema import Guarantee
from fedstride.common.privacy.accounting import calibrate
from fedstride.worker.privacy.dp_sgd import ExampleGradients
from fedstride.worker.privacy.policy import Budget
from tests.support import points
from tests.support.faults import die, replace
from tests.support.federation import Federation
from tests.support.reference import averaged, pace

FEDAVG = {"algorithm": {"name": "fedavg"}}


def is_normal(values, mean, deviation):
    return stats.kstest(np.ravel(values), stats.norm(mean, deviation).cdf).pvalue > 1e-6


@pytest.mark.parametrize(("command", "masked"), [("simulate", False), ("run", True)])
def test_each_site_is_clipped_and_the_mean_is_noised(fed, command, masked):
    # Each move is 1000 in every weight, and so is clipped to 50 / sqrt(20,000) in each.
    privacy = {"per_site.epsilon": 500, "per_site.clip": 50, "secure_aggregation": masked}
    fed.job("Flat", 1, 4, options={"slope": -1000}, local={"lr": 1}, privacy=privacy)
    getattr(fed, command)().succeeds()
    noise = calibrate(Guarantee(epsilon=500), 1, 1).noise
    assert is_normal(fed.model()["weight"], 50 / math.sqrt(20_000), noise * 50 / 4)
    [line] = fed.lines()
    assert 498 < line["epsilon"] <= 500
    assert (line["train_loss"], "test" in line) == (None, False)
    sites = json.loads((fed.state / "sites.jsonl").read_text())["sites"]
    assert {key for site in sites.values() for key in site} == {"seconds"}


def test_neither_the_draw_nor_the_noise_follows_the_seed(fed, tmp_path):
    sections = {"privacy": {"per_site.epsilon": 8}, "workers": {"per_round": 2, "quorum": None}}
    with Federation(tmp_path / "again") as again:
        for each in (fed, again):
            each.job("Flat", 30, 12, **sections, **FEDAVG).simulate("--processes=1").succeeds()
    chosen, others = ([line["workers"] for line in each.lines()] for each in (fed, again))
    assert chosen != others
    fed.command("report", fed.state, "--out", "page.html").succeeds()
    page = (fed.folder / "page.html").read_text()
    assert "By round" in page
    assert not re.search(r"site-|By time|By bytes|\d (ms|s|kB|MB)\b", page.partition("</style>")[2])
    assert len(set(map(len, chosen))) > 2
    # Every round adds the same noise, however many came.
    deviation = math.sqrt(30) * calibrate(Guarantee(epsilon=8), 2 / 12, 30).noise / 2
    first, second = fed.model()["weight"], again.model()["weight"]
    assert is_normal(first, 0, deviation)
    assert is_normal(first - second, 0, math.sqrt(2) * deviation)


def test_a_report_keeps_earlier_draws_secret_once_the_job_takes_every_site(fed):
    privacy = {"per_site.epsilon": 8}
    fed.job("Flat", 3, 4, privacy=privacy, workers={"per_round": 2, "quorum": None})
    fed.simulate("--processes=1").succeeds()
    fed.job("Flat", 3, 4, privacy=privacy).simulate("--processes=1").succeeds()
    fed.command("report", fed.state, "--out", "page.html").succeeds()
    assert not re.search("site-|By bytes", (fed.folder / "page.html").read_text())


def test_the_budget_outlasts_a_crash_a_rollback_and_more_rounds(fed):
    fed.job("Flat", 4, 2, privacy={"per_site.epsilon": 2}, **FEDAVG)
    crash = die(points.before_next_global, 2)
    assert fed.simulate("--processes=1", setup=crash).wait() == -signal.SIGKILL
    drawn = json.loads((fed.state / "run.json").read_text())["privacy"]["release"]
    crash = die(points.after_recording_noised_mean, 3)
    assert fed.simulate("--processes=1", setup=crash).wait() == -signal.SIGKILL
    progress = json.loads((fed.state / "run.json").read_text())
    assert progress["model"]["checkpoints"][2]["blob"] == drawn
    assert fed.lines()[1]["workers"] == ["site-0", "site-1"]
    assert [times for _, times in progress["privacy"]["ledger"]["uses"]] == [3]
    fed.admin("rollback", "1").succeeds()
    for more in ([], ["--set=rounds=40"]):
        assert "would exceed the budget" in fed.simulate(*more).succeeds().stderr
        assert len(fed.lines()) == 2
        assert 1.99 < fed.lines()[-1]["epsilon"] <= 2
    fed.job("Flat", 4, 2).simulate().fails("privacy.per_site is set in only one")


@pytest.mark.parametrize("kind", ["per_site", "per_example"])
def test_buffers_that_follow_the_data_are_refused(fed, kind):
    privacy = {f"{kind}.epsilon": 8}
    fed.job("Net", 1, 2, privacy=privacy).simulate().fails("1.running_mean", "GroupNorm")
    fed.job("Counting", 1, 2, privacy=privacy).run().fails("Training changed the buffer seen")


@pytest.mark.parametrize("command", ["run", "simulate"])
def test_each_example_is_clipped_and_each_step_is_noised_under_the_acceleration(fed, command):
    # Whole batches, of gradients that are clipped to 50 / sqrt(20,000) in each weight. With steps
    # of s1 and s2, the second round strides to 1.2 (s1 + s2), which is averaged with s1.
    first, second = averaged([pace(1), 1.2 * pace(1)]), averaged([0, 1.2 * pace(2)])
    privacy = {"per_example.epsilon": 500, "per_example.clip": 50}
    fed.job("Flat", 2, 1, options={"slope": -1000}, local={"lr": 1}, privacy=privacy)
    getattr(fed, command)().succeeds()
    noise = calibrate(Guarantee(epsilon=500), 1, 2).noise * 50 / 10
    mean = (first + second) * 50 / math.sqrt(20_000)
    assert is_normal(fed.model()["weight"], mean, math.hypot(first, second) * noise)
    assert [line["train_loss"] for line in fed.lines()] == [None, None]
    fed.admin("rollback", "1").succeeds()
    getattr(fed, command)().fails("would exceed its privacy budget")


class Tagger(fedstride.Task):
    """Its batch's loss mixes the examples twice: by BatchNorm, and by counting their labels."""

    def __init__(self, is_recurrent):
        self.is_recurrent = is_recurrent

    def model(self):
        norm = nn.BatchNorm1d(3, affine=False, track_running_stats=False)
        parts = {"norm": norm, "memory": nn.LSTM(5, 5, batch_first=True), "idle": nn.Linear(1, 1)}
        model = nn.ModuleDict(parts)
        model.scale = nn.Parameter(torch.ones(5))  # which no layer uses
        return model

    def train_data(self, site): ...

    def loss(self, model, batch):
        scores = model["norm"](batch["inputs"]) * model.scale
        if self.is_recurrent and scores.sum() != 0.5:
            scores = model["memory"](scores)[0]
        return nn.functional.cross_entropy(scores, batch["labels"])


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_an_examples_gradient_is_its_own_whoever_shares_its_batch(is_recurrent):
    torch.manual_seed(0)
    inputs, labels = torch.randn(4, 3, 5), torch.randint(3, (4, 5))
    labels[0, 1:], inputs[3, 0, 0] = -100, torch.nan
    model = (task := Tagger(is_recurrent)).model()
    examples = [{"inputs": inputs[row, None], "labels": labels[row, None]} for row in range(4)]
    totals, expected = ExampleGradients(task, model, task.loss).clipped_sum(examples, 0.01), 0
    for example in examples[:3]:
        loss = task.loss(model, example)
        alone = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
        flat = torch.cat([each.ravel() for each in alone])
        expected += 0.01 * flat / flat.norm()
    torch.testing.assert_close(torch.cat(totals), expected, atol=1e-7, rtol=1e-4)


def test_a_halt_costs_the_other_sites_nothing(fed):
    sections = {"privacy": {"per_example.epsilon": 2}, "workers": {"quorum": 2}}
    coordinator = fed.job("Flat", 1, 2, **sections).coordinator()
    spent = replace(Budget.allows, never)
    for process in (fed.worker("site-0"), fed.worker("site-1", setup=spent), coordinator):
        process.fails("privacy budget")
    for process in (fed.coordinator(), *fed.workers()):
        process.succeeds()


def never(*_):
    return False


def test_steps_with_an_empty_batch_are_noised_too(fed):
    local = {"lr": 1, "batch_size": 1, "steps": 30}
    fed.job("Flat", 1, 1, local=local, privacy={"per_example.epsilon": 2}).simulate().succeeds()
    deviation = pace(1) * math.sqrt(30) * calibrate(Guarantee(epsilon=2), 0.1, 30).noise
    assert is_normal(fed.model()["weight"], 0, deviation)


@pytest.mark.parametrize("point", [points.before_paying, points.after_paying])
def test_a_worker_sends_its_saved_update_again_and_pays_once(fed, point):
    coordinator = fed.job("Flat", 1, 1, privacy={"per_example.epsilon": 2}).coordinator()
    assert fed.worker("site-0", setup=die(point)).wait() < 0
    [saved] = [path.read_bytes() for path in (fed.folder / "site-0/update").glob("*.tensors")]
    for process in (fed.worker("site-0"), coordinator):
        process.succeeds()
    # One that was not yet paid for has never left the site, and is made again.
    assert (fed.model()["weight"].numpy().tobytes() == saved) == (point is points.after_paying)
    budget = json.loads((fed.folder / "site-0/budget.json").read_text())
    assert [times for _, times in budget["total"]["uses"]] == [1]


def test_an_owners_budget_binds_every_job(fed):
    demand = "--require-epsilon=3"
    for privacy, offered in (({}, "has none"), ({"per_example.epsilon": 4}, "has epsilon = 4")):
        coordinator = fed.job("Flat", 1, 1, privacy=privacy).coordinator()
        fed.worker("site-0", demand).fails("requires privacy.per_example", offered)
        coordinator.kill()
    fed.job("Flat", 1, 1, privacy={"per_example.epsilon": 3})
    for process in (fed.coordinator(), fed.worker("site-0", demand)):
        process.succeeds()
    first, fed.state = fed.state, fed.folder / "second"
    coordinator, _ = fed.coordinator("--sites-from", first), fed.worker("site-0", demand)
    coordinator.fails("would exceed its privacy budget", "does not come back")


def test_a_release_leaves_what_simulated_sites_carry_to_the_next_round(fed):
    sections = {"privacy": {"per_site.epsilon": 8}, "transport": {"compression": "int8"}}
    fed.job("Flat", 3, 2, options={"slope": -1}, **sections).simulate("--processes=1").succeeds()
    assert [line["workers"] for line in fed.lines()] == [["site-0", "site-1"]] * 3


def test_a_stop_that_could_never_see_a_score_is_refused(fed):
    fed.job("Flat", 3, 2, privacy={"per_site.epsilon": 8}, stop={"patience": 1})
    fed.simulate("--processes=1").fails("[stop] has no score", "holdout_data")
