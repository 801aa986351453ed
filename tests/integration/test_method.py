"""Real processes against rounds that are worked out independently."""

import pytest

from tests.support import reference
from tests.support.federation import Federation
from tests.support.reference import STRIDE

SIZES = [3, 40, 9, 1]  # 1, 10, 3 and 1 steps of 4
LOCAL = {"batch_size": 4, "lr": 0.02}


def exactly(value):
    return pytest.approx(value, abs=1e-9, rel=0)


@pytest.mark.parametrize(
    ("per_round", "algorithm"),
    [(4, {}), (2, {}), (2, {"momentum": 0.5}), (4, {"beta": 0.03}), (3, {"beta": 0.01})],
)
def test_every_round_matches_the_definition(fed, per_round, algorithm):
    sections = {
        "workers": {"per_round": per_round},
        "algorithm": STRIDE | algorithm,
        "local": LOCAL,
    }
    fed.job("ScoredBowl", 8, 4, options={"sizes": SIZES}, **sections).run().succeeds()

    lines = fed.lines()
    chosen = reference.participants(lines)
    expected = reference.globals_of(chosen, SIZES, **LOCAL, **algorithm)
    assert [line["round"] for line in lines] == list(range(1, 9))
    assert {len(sites) for sites in chosen} == {per_round}
    assert per_round == 4 or len(set(map(tuple, chosen))) > 2
    assert fed.model()["w"].tolist() == exactly(expected[-1])
    # Sites score a global as the next round begins; everyone scores the last.
    for line, w, scorers in zip(lines, expected[1:], [*chosen[1:], range(4)], strict=True):
        assert line["holdout"] == {"loss": exactly(reference.loss(w, 0))}
        weighted = sum((i + 1) * reference.loss(w, i) for i in scorers)
        assert line["test"] == {"loss": exactly(weighted / sum(i + 1 for i in scorers))}


def test_two_rounds_by_hand(fed):
    # One site, one step: v = w + 0.5 (c - w), towards c = (1, 0, 0.5) from (1, 1, 1).
    # Round 1: (1, 0.5, 0.75). Round 2: v = (1, 0.25, 0.625), and w = v + 0.8 (v - 1).
    fed.job("Bowl", 2, 1, local={"lr": 0.5}, algorithm=STRIDE).run().succeeds()
    assert fed.model()["w"].tolist() == exactly([1, -0.35, 0.325])
    first, second = fed.lines()
    assert first.pop("seconds") > 0
    assert first == {
        "round": 1,
        "workers": ["site-0"],
        "rejected": {},
        "missing": [],
        "bytes_up": 24,
        "bytes_down": 24,
        "train_loss": 0.625,
    }
    assert second["train_loss"] == 0.15625


def test_momentum_zero_is_fedavg_and_stride_sends_no_more(tmp_path):
    digests, traffic = {}, {}
    for name, algorithm in {
        "zero": STRIDE | {"momentum": 0},
        "fedavg": {"name": "fedavg"},
        "stride": STRIDE,
    }.items():
        with Federation(tmp_path / name) as fed:
            fed.job("Net", 4, 3, algorithm=algorithm).run().succeeds()
            digests[name] = fed.digest()
            traffic[name] = [(line["bytes_up"], line["bytes_down"]) for line in fed.lines()]
    assert digests["zero"] == digests["fedavg"] != digests["stride"]
    size = (40 + 32 + 27) * 4 + 8  # three layers in float32, and BatchNorm's counter
    assert traffic["stride"] == traffic["fedavg"] == [(3 * size, 3 * size)] * 4


def test_the_order_of_arrival_does_not_matter_but_the_seed_does(tmp_path):
    digests = []
    for seed, order in [(0, [0, 1, 2]), (0, [2, 0, 1]), (1, [0, 1, 2])]:
        with Federation(tmp_path / str(len(digests))) as fed:
            fed.job("Held", 2, 3, seed=seed)
            holds = [fed.hold(f"site-{index}", 2) for index in range(3)]
            run = fed.run()
            for hold in holds:
                fed.until_held(hold)
            for index in order[:-1]:
                holds[index].unlink()
                fed.until(lambda index=index: fed.states()[f"site-{index}"] == "delivered")
            holds[order[-1]].unlink()
            run.succeeds()
            digests.append(fed.digest())
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_momentum_takes_effect_in_any_precision(fed, dtype):
    # Each step adds 1/16, one bf16 spacing between 8 and 16, and round 1 ends at 8 + 1.
    fed.job(
        "Slope",
        2,
        1,
        options={"dtype": dtype},
        local={"steps": 16, "lr": 1 / 16},
        algorithm=STRIDE | {"momentum": 0.25},
    )
    fed.run().succeeds()
    beta = 1.25 ** (1 / 16) - 1  # a first momentum term of 0.015: under half a bf16 spacing
    expected = 8 + 1.25 + (1 + beta) * 0.25 / beta / 16  # 10.38, where FedAvg gives 10
    tolerance = {"bfloat16": 1 / 32, "float16": 1 / 256, "float64": 1e-9}[dtype]
    assert fed.model()["w"].item() == pytest.approx(expected, abs=tolerance)
    assert str(fed.model()["w"].dtype) == f"torch.{dtype}"


def test_an_unstable_beta_is_refused_with_the_largest_stable_one(fed):
    fed.job("Bowl", 3, 2, local={"steps": 10}, algorithm=STRIDE | {"beta": 0.1})
    fed.run().fails("algorithm.beta = 0.1", "largest stable value is 0.07177")  # 2 ** 0.1 - 1
