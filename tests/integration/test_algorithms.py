"""Each rival against rounds worked out by hand, and across crashes."""

import math
import signal

import pytest

from fedstride.coordinator.aggregation.next_global import AVERAGE_POWER
from tests.support import points, reference
from tests.support.faults import die
from tests.support.federation import TASKS, Federation
from tests.support.tasks import UNTOUCHED, Menagerie, bits

# Sites pull w from 0 towards 4 and 8. One step at rate 1/2 halves the way, so the mean of the
# updates is (w + 6) / 2, and its move from w = 0 is 3.
ADAM = {"lr": 1, "momentum": 0.5, "beta2": 0.75, "tau": 0.5}
BY_HAND = [
    # v = 3, w = 3. Then the move is 1.5, so v = 1.5 + 1.5.
    ({"name": "fedavgm", "momentum": 0.5}, 1, 6),
    # w = 0.5 * 3. Then the move is 2.25, so v = 1.5 + 2.25.
    ({"name": "fedavgm", "momentum": 0.5, "lr": 0.5}, 1, 1.5 + 0.5 * 3.75),
    # w = 3 + 1.5. Then the move is 0.75, and v = 1.5 + 0.75.
    ({"name": "fedavgm", "momentum": 0.5, "nesterov": True}, 1, 4.5 + 0.75 + 0.5 * 2.25),
    # w = 3. Then each worker strides from 4.5 to 4.5 * 1.25, a move of 2.625.
    ({"name": "fedavgm", "momentum": 0.5, "worker_momentum": 0.25}, 1, 3 + 1.5 + 2.625),
    # A first step goes half the way. At the second, the pull back cancels the pull on.
    ({"name": "fedprox", "mu": 1}, 2, 4.5),
    # m = 1.5 and v = 2.25, so w = 1.5 / 2. Then the move is 2.625.
    (ADAM | {"name": "fedadam"}, 1, 0.75 + 2.0625 / (math.sqrt(1.6875 + 2.625**2 / 4) + 0.5)),
    (ADAM | {"name": "fedyogi"}, 1, 0.75 + 2.0625 / (math.sqrt(2.25 + 2.625**2 / 4) + 0.5)),
    # The model is 3, and sites train from 4.5, half the way as under fedprox.
    ({"name": "fedacg", "momentum": 0.5, "mu": 1}, 2, 5.25),
    # The globals are 3 and 4.5, and the first keeps a weight of 1 / (2 + AVERAGE_POWER).
    ({"name": "fedavg", "average": True}, 1, 4.5 - 1.5 / (2 + AVERAGE_POWER)),
]


@pytest.mark.parametrize(("algorithm", "steps", "expected"), BY_HAND)
def test_two_rounds_by_hand(fed, algorithm, steps, expected):
    fed.job("Line", 2, 2, local={"lr": 0.5, "steps": steps}, algorithm=algorithm)
    fed.simulate("--processes=1").succeeds()
    assert fed.model()["w"].item() == pytest.approx(expected, abs=1e-12)


def test_scaffold_by_hand_with_unequal_sites(fed):
    # Round 1: one step to 2, and two steps to 6, so w = (2 + 2 * 6) / 3 = 14/3.
    # c_0 = -2 / 0.5 = -4, c_1 = -6 / 1 = -6, and c = -16/3. Each step now adds (c_i - c) / 2:
    # site 0 goes to 13/3 + 2/3 = 5; site 1 to 19/3 - 1/3 = 6, and then to 7 - 1/3.
    sections = {"local": {"lr": 0.5, "batch_size": 1}, "options": {"sizes": [1, 2]}}
    fed.job("Line", 2, 2, algorithm={"name": "scaffold"}, **sections).run().succeeds()
    assert fed.model()["w"].item() == pytest.approx((5 + 2 * 20 / 3) / 3, abs=1e-12)
    assert [line["bytes_down"] for line in fed.lines()] == [16, 32]


@pytest.mark.parametrize("per_round", [4, 2])
def test_scaffold_ends_at_the_true_optimum_where_fedavg_drifts(fed, per_round):
    # Curvatures 1 to 4 and weights 1, 2, 3, 2: the optimum is (1 + 8 + 27 + 32) / (1 + 4 + 9 + 8).
    sections = {"local": {"lr": 0.02, "steps": 10}, "workers": {"per_round": per_round}}
    fed.job("Bowl", 90, 4, options={"sizes": [1, 2, 3, 2]}, **sections)
    fed.simulate("--processes=1", "--set=algorithm.name=scaffold").succeeds()
    assert fed.model()["w"][0].item() == pytest.approx(68 / 22, abs=1e-6)


@pytest.mark.parametrize("name", ["fedavgm", "fedadam", "scaffold", "fedacg", "stride-plus"])
def test_state_survives_a_crash_of_either_side(fed, tmp_path, name):
    sections = {"algorithm": {"name": name}, "workers": {"per_round": 2}, "local": {"lr": 0.02}}
    with Federation(tmp_path / "calm") as calm:
        calm.job("Net", 6, 3, **sections).simulate("--processes=1").succeeds()
    crash = die(points.before_commit, 3)
    doomed = fed.job("Net", 6, 3, **sections).coordinator(setup=crash)
    second = [line["round"] for line in calm.lines() if "site-0" in line["workers"]][1]
    first = fed.worker("site-0", setup=die(points.before_upload, second))
    others = [fed.worker("site-1"), fed.worker("site-2")]
    for _ in range(2):
        fed.until(lambda: any(each and each.status for each in (doomed, first)))  # noqa: B023
        if doomed and doomed.status:
            assert doomed.status == -signal.SIGKILL, doomed.stderr
            doomed = others.append(fed.coordinator())
        else:
            assert first.status == -signal.SIGKILL, first.stderr
            first = others.append(fed.worker("site-0"))
    for process in others:
        process.succeeds()
    assert fed.outcome() == calm.outcome()


@pytest.mark.parametrize("name", ["fedyogi", "scaffold", "fedacg", "stride-plus"])
def test_every_kind_of_tensor_keeps_its_dtype_and_its_infinities(fed, name):
    fed.job("Zoo", 3, 3, algorithm={"name": name, "average": True}, local={"lr": 0.01})
    fed.simulate("--processes=1").succeeds()
    model, first = fed.model(), Menagerie().state_dict()
    assert {key: model[key].dtype for key in first} == {key: first[key].dtype for key in first}
    assert model["masked"].isfinite().tolist() == [True, True, True, False]
    assert not model["in_float64"].equal(first["in_float64"])
    for key in UNTOUCHED - {"frozen"}:
        assert bits(model[key]) == bits(first[key]), key


def test_an_average_travels_only_for_the_last_scores(fed):
    algorithm = {"name": "fedavg", "average": True}
    fed.job("ScoredBowl", 3, 1, algorithm=algorithm, local={"lr": 0.5}).run().succeeds()
    first, second, last = fed.lines()
    assert first["bytes_down"] == second["bytes_down"] == last["bytes_down"] == 24
    assert second["test"]["loss"] < second["holdout"]["loss"]  # the global is ahead of the average
    loss = reference.loss(fed.model()["w"].tolist(), 0)
    assert last["test"] == last["holdout"] == {"loss": pytest.approx(loss)}


@pytest.mark.parametrize("command", ["run", "simulate"])
def test_a_users_own_algorithm(fed, command):
    # Up by 0.25; then memory pushes workers far down, so down by 2 and by 3 times as much.
    algorithm = {"name": f"{TASKS}:SignStep", "options.size": 0.25}
    getattr(fed.job("Line", 3, 2, algorithm=algorithm), command)().succeeds()
    assert fed.model()["w"].item() == 0.25 - 0.5 - 0.75


def test_a_job_cannot_make_a_site_import_an_algorithm(fed):
    source = "import fedstride\nclass Mine(fedstride.Algorithm): ...\n"
    (fed.folder / "mine.py").write_text(source)
    coordinator = fed.job("Line", 1, 1, algorithm={"name": "mine.py:Mine"}).coordinator()
    fed.worker("site-0").fails("uses the algorithm Mine", "--algorithm FILE:Mine")
    fed.worker("site-0", "--algorithm", "mine.py:Mine").succeeds()
    coordinator.succeeds()


def test_another_algorithm_starts_without_the_state_of_the_last(fed):
    local = {"lr": 0.5}
    fed.job("Line", 1, 2, local=local, algorithm={"name": "fedacg", "momentum": 0.5})
    fed.simulate("--processes=1").succeeds()
    fed.job("Line", 2, 2, local=local, algorithm={"name": "fedavgm"})
    fed.simulate("--processes=1").succeeds()
    assert fed.model()["w"].item() == (4.5 + 6) / 2
