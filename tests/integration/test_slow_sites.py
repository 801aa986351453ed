"""Timed steps and asynchronous rounds, against numbers worked out by hand."""

import json

import pytest
import torch
from torch.utils.data import TensorDataset

import fedstride
from fedstride.coordinator.run.asynchronous import age_factor
from tests.support import points
from tests.support.faults import die
from tests.support.reference import STRIDE


class Slope(fedstride.Task):
    """Each step of a site adds the learning rate to that site's own weight."""

    def model(self):
        return torch.nn.ParameterDict({"w": torch.zeros(3, dtype=torch.float64)})

    def train_data(self, site):
        return TensorDataset(torch.full([4], site.index))

    def loss(self, model, batch):
        return -model["w"][batch[0][0]]


class Valley(Slope):
    """Site i pulls the first weight to 10 i."""

    def loss(self, model, batch):
        return (model["w"][0] - 10 * batch[0][0]).square() / 2


def job(fed, task, rounds, count=3, buffer=None, **sections):
    fed.tasks = __file__
    workers = {"quorum": None, "buffer": buffer, "lease": 2} if buffer else {}
    return fed.job(task, rounds, count, workers=workers | sections.pop("workers", {}), **sections)


def test_timed_sites_weigh_alike_and_get_the_whole_momentum(fed):
    local = {"seconds": 1.0, "lr": 0.001}
    job(fed, "Slope", 2, local=local, algorithm=STRIDE | {"momentum": 0.5})
    fed.simulate("--step-seconds=0.5,0.1,0.01", "--round-trip=0.25").succeeds()
    steps = torch.tensor([2.0, 10, 100], dtype=torch.float64)
    shares = 1 / steps / (1 / steps).sum()
    first = shares * steps * 0.001
    # With b = 1.5 ** (1 / n), n steps multiply the global by 1.5, and add lr * (b + ... + b ** n).
    own = 0.001 * 0.5 / (1 - 1.5 ** (-1 / steps))
    assert first[0] == pytest.approx(first[2])
    torch.testing.assert_close(fed.model()["w"], 1.5 * first + shares * own)
    assert [line["seconds"] for line in fed.lines()] == pytest.approx([1.25, 1.25])


def test_real_sites_take_the_steps_that_fit(fed):
    job(fed, "Slope", 2, 1, local={"seconds": 0.05, "lr": 1}, algorithm={"name": "fedavg"})
    fed.run().succeeds()
    assert fed.model()["w"][0] > 2


def test_an_update_is_a_move_from_its_own_global(fed):
    job(fed, "Slope", 3, buffer=2, local={"steps": 1, "lr": 1}, algorithm={"name": "fedavg"})
    fed.simulate("--step-seconds=1,2.2,3.1").succeeds()
    lines = [(x["workers"], x["ages"], x["seconds"]) for x in fed.lines()]
    assert lines == [
        (["site-0", "site-0"], [0, 0], 2),
        (["site-1", "site-0"], [1, 0], 1),
        (["site-2", "site-0"], [2, 0], 1),
    ]
    # A share is 1/3, times the factor of the rounds it took over the 3/2 of an average site.
    fresh, stale, stalest = 2 / 9, 0.75**0.25 / 3, 0.5**0.25 / 3
    assert fed.model()["w"].tolist() == pytest.approx([4 * fresh, stale, stalest])


@pytest.mark.parametrize("speeds", ["1,1,1", "1,3,30"])
def test_high_momentum_settles_whatever_the_staleness(fed, speeds):
    local = {"steps": 1, "lr": 0.05}
    job(fed, "Valley", 300, buffer=1, local=local, algorithm=STRIDE | {"momentum": 0.8})
    fed.simulate(f"--step-seconds={speeds}", "--processes=1").succeeds()
    assert 0 < fed.model()["w"][0] < 20
    if speeds == "1,1,1":
        assert fed.model()["w"][0] == pytest.approx(10, abs=0.5)


def test_no_update_is_lost_or_counted_twice_across_kills(fed):
    job(fed, "Slope", 12, buffer=2, local={"steps": 1, "lr": 1}, algorithm={"name": "fedavg"})
    first, workers = fed.coordinator(setup=die(points.before_commit, 5)), fed.workers()
    assert first.wait() < 0
    workers[1].kill()
    fed.worker("site-1")
    fed.coordinator().succeeds()
    expected, counted = [0.0] * 3, [0] * 3
    for line in fed.lines():
        for name, age in zip(line["workers"], line["ages"], strict=True):
            expected[int(name[-1])] += age_factor((age + 1) / 1.5) / 3
            counted[int(name[-1])] += 1
    assert sum(counted) == 24 and fed.model()["w"].tolist() == pytest.approx(expected)
    for index in (0, 2):  # all that a site trained has counted, but for its last at the end
        entries = map(json.loads, (fed.folder / f"site-{index}/audit.jsonl").open())
        turns = {(x["round"], x["attempt"]) for x in entries if x.get("kind") == "update"}
        assert counted[index] <= len(turns) <= counted[index] + 1


def test_a_site_that_never_counted_is_named_at_the_end(fed):
    job(fed, "Slope", 2, local={"steps": 1}, workers={"quorum": 2, "deadline": 2})
    ended = fed.simulate("--step-seconds=1,1,5").succeeds()
    assert "the model is incomplete: no update of site-2 ever counted" in ended.stderr
    assert json.loads((fed.state / "scores.json").read_text())["never_counted"] == ["site-2"]
    assert "done, but without any update of site-2" in fed.admin("status").succeeds().stdout


def test_what_needs_one_start_is_refused_beside_a_buffer(fed):
    job(fed, "Slope", 2, buffer=2, privacy={"secure_aggregation": True})
    fed.simulate().fails("cannot be combined with workers.buffer")
