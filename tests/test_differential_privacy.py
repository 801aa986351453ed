"""Statistical checks fail by chance about once in a million runs."""

import json
import math
import signal

import numpy as np
import pytest
from opacus.accountants import RDPAccountant
from scipy import stats

from fedstride.common import chance
from fedstride.common.accounting import Ledger, Mechanism, calibrate
from fedstride.common.privacy_settings import Guarantee
from tests.support.faults import die
from tests.support.federation import Federation

FEDAVG = {"algorithm": {"name": "fedavg"}}


def is_normal(values, mean, deviation):
    return stats.kstest(np.ravel(values), "norm", (mean, deviation)).pvalue > 1e-6


def test_epsilon_against_published_values():
    # Abadi et al. (2016) give 1.26 for these by the moments accountant. Later conversions are
    # tighter, though never below the true value, which is about 0.95.
    assert 0.95 < Ledger().plus(Mechanism(4, 0.01), 10_000).epsilon(1e-5) < 1.26
    # By hand, at the best whole order, 5: 5/2 + ln(4/5) - ln(5e-5) / 4.
    assert Ledger().plus(Mechanism(1, 1), 1).epsilon(1e-5) == pytest.approx(4.75273, abs=1e-5)


@pytest.mark.parametrize(("rate", "times"), [(1, 40), (0.1, 200), (256 / 60_000, 14_000)])
def test_noise_is_just_enough_by_another_accountant(rate, times):
    other = RDPAccountant()
    other.history = [(calibrate(Guarantee(epsilon=3), rate, times).noise, rate, times)]
    assert 2.95 < other.get_epsilon(1e-5) <= 3


def test_a_sample_takes_each_number_by_its_own_toss():
    samples = [chance.sample(50, 0.2) for _ in range(4000)]
    counts = np.bincount(np.concatenate(samples).astype(int))
    assert len(counts) == 50
    assert abs(counts - 800).max() < 6 * math.sqrt(4000 * 0.2 * 0.8)
    assert np.var([len(each) for each in samples]) == pytest.approx(50 * 0.2 * 0.8, rel=0.15)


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
    assert len(set(map(len, chosen))) > 2
    # Every round adds the same noise, however many came.
    deviation = math.sqrt(30) * calibrate(Guarantee(epsilon=8), 2 / 12, 30).noise / 2
    first, second = fed.model()["weight"], again.model()["weight"]
    assert is_normal(first, 0, deviation)
    assert is_normal(first - second, 0, math.sqrt(2) * deviation)


def test_the_budget_outlasts_a_crash_a_rollback_and_more_rounds(fed):
    fed.job("Flat", 4, 2, privacy={"per_site.epsilon": 2}, **FEDAVG)
    crash = die("before", "coordinator.succession:Succession.follow", 2)
    assert fed.simulate("--processes=1", setup=crash).wait() == -signal.SIGKILL
    drawn = json.loads((fed.state / "run.json").read_text())["release"]
    crash = die("after", "coordinator.store:RunStore.commit", 5)
    assert fed.simulate("--processes=1", setup=crash).wait() == -signal.SIGKILL
    progress = json.loads((fed.state / "run.json").read_text())
    assert progress["checkpoints"][2]["blob"] == drawn
    assert [times for _, times in progress["ledger"]["uses"]] == [3]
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
    # of s1 and s2, the second round strides to 1.8 (s1 + s2).
    privacy = {"per_example.epsilon": 500, "per_example.clip": 50}
    fed.job("Flat", 2, 1, options={"slope": -1000}, local={"lr": 1}, privacy=privacy)
    getattr(fed, command)().succeeds()
    noise = calibrate(Guarantee(epsilon=500), 1, 2).noise * 50 / 10
    assert is_normal(fed.model()["weight"], 3.6 * 50 / math.sqrt(20_000), 1.8 * 2**0.5 * noise)
    assert [line["train_loss"] for line in fed.lines()] == [None, None]
    fed.admin("rollback", "1").succeeds()
    getattr(fed, command)().fails("would exceed its privacy budget")


def test_steps_with_an_empty_batch_are_noised_too(fed):
    local = {"lr": 1, "batch_size": 1, "steps": 30}
    fed.job("Flat", 1, 1, local=local, privacy={"per_example.epsilon": 2}).simulate().succeeds()
    deviation = math.sqrt(30) * calibrate(Guarantee(epsilon=2), 0.1, 30).noise
    assert is_normal(fed.model()["weight"], 0, deviation)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_worker_sends_its_saved_update_again_and_pays_once(fed, when):
    coordinator = fed.job("Flat", 1, 1, privacy={"per_example.epsilon": 2}).coordinator()
    assert fed.worker("site-0", setup=die(when, "worker.budget:Budget.spend")).wait() < 0
    [saved] = [path.read_bytes() for path in (fed.folder / "site-0/update").glob("*.tensors")]
    for process in (fed.worker("site-0"), coordinator):
        process.succeeds()
    assert fed.model()["weight"].numpy().tobytes() == saved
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
    (fed.state / "run.json").unlink()  # a new run, with the same sites
    coordinator, _ = fed.coordinator(), fed.worker("site-0", demand)
    coordinator.fails("would exceed its privacy budget")
