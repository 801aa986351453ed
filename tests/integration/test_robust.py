import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedstride.common.job.schema import Job
from fedstride.common.tensors.deltas import shares
from fedstride.common.tensors.packing import Packing, TensorSpec
from fedstride.coordinator.aggregation import robust
from fedstride.coordinator.aggregation.aggregator import Contribution, Updates
from fedstride.coordinator.aggregation.next_global import aggregator_for

# The last site is bad, and claims most examples.
SITES = {"targets": [1, 2, 4, 9, -1000], "sizes": [1, 1, 1, 1, 16]}
TO_THE_TARGET = {"lr": 2}  # in one step, at round 1's pace of 1/2


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        ({"aggregate": "median"}, 2),
        ({"aggregate": "trimmed-mean"}, 7 / 3),
        ({"aggregate": "Trimmed_Mean", "trim": 0.01}, 7 / 3),
        ({"norm_bound": 3}, (1 + 2 + 3 + 3 - 16 * 3) / 20),
        ({"norm_bound": "median", "max_share": 0.2}, (1 + 2 + 4 + 4 - 4) / 5),
        ({"aggregate": "median", "norm_bound": 1.5}, 1.5),
    ],
)
def test_by_hand(fed, algorithm, expected):
    fed.job("Line", 1, 5, options=SITES, local=TO_THE_TARGET, algorithm=algorithm)
    fed.simulate("--processes=1").succeeds()
    assert fed.model()["w"].item() == pytest.approx(expected, abs=1e-12)


def test_a_cap_on_shares_by_hand(fed):
    options = SITES | {"targets": [1, 2, 4, 9, -10]}
    fed.job("Line", 1, 5, options=options, local=TO_THE_TARGET, algorithm={"max_share": 0.4})
    fed.simulate("--processes=1").succeeds()
    assert fed.model()["w"].item() == pytest.approx(0.15 * 16 - 4, abs=1e-12)


@pytest.mark.parametrize("name", ["fedavg", "stride"])
def test_momentum_does_not_add_to_what_a_bad_site_gains(fed, name):
    # The bad site is always trimmed, along with the highest, so the pull is to 7/3 with or without.
    algorithm = {"name": name, "aggregate": "trimmed-mean"}
    fed.job("Line", 160, 5, options=SITES, local={"lr": 0.9}, algorithm=algorithm)
    fed.simulate("--processes=1").succeeds()
    assert fed.model()["w"].item() == pytest.approx(7 / 3, abs=1e-6)


@pytest.mark.parametrize(("name", "gain"), [("fedavg", 1), ("stride", 1 / 1.8)])
def test_momentum_does_not_amplify_what_a_norm_bound_lets_through(fed, name, gain):
    # The bad site always gets a move of -3 through, so the four others settle where each moves by
    # 3 / 4. That move is 0.9 * (4 - w), which a stride from an anchor at w makes 1.8 times.
    options, algorithm = {"targets": [4, 4, 4, 4, -1000]}, {"name": name, "norm_bound": 3}
    fed.job("Line", 100, 5, options=options, local={"lr": 0.9}, algorithm=algorithm)
    fed.simulate("--processes=1").succeeds()
    assert fed.model()["w"].item() == pytest.approx(4 - gain * 0.75 / 0.9, abs=1e-6)


@pytest.mark.parametrize("aggregate", ["median", "trimmed-mean", "mean"])
def test_huge_values_and_counters_do_not_get_through_at_any_stretch(
    tmp_path, monkeypatch, aggregate
):
    monkeypatch.setattr(robust, "SORTED_BYTES", 4096)
    specs = (
        TensorSpec(("n",), "int64", (1,), "buffer"),
        TensorSpec(("w",), "float32", (999,), "trainable"),
    )
    honest = np.random.default_rng(0).normal(size=(4, 999)).astype("f4")
    rows = [(0, np.zeros(999)), *((7, row) for row in honest), (2**60, np.full(999, 3e38))]
    for index, (count, values) in enumerate(rows):
        (tmp_path / str(index)).write_bytes(
            np.int64(count).tobytes() + np.float32(values).tobytes()
        )
    updates = [Contribution(tmp_path / str(index), 0.2) for index in range(1, 6)]
    bound = "median" if aggregate == "mean" else None
    algorithm = {"aggregate": aggregate, "norm_bound": bound}
    job = Job(task="t.py:T", rounds=1, workers={"count": 5}, algorithm=algorithm)
    count, values = aggregator_for(job, Updates(Packing(specs), tmp_path / "0", updates)).blocks()
    assert np.frombuffer(count, np.int64) == 7
    ordered = np.sort(honest, axis=0)
    if aggregate == "mean":
        assert np.linalg.norm(np.frombuffer(values, "f4")) <= np.linalg.norm(honest, axis=1).max()
    else:
        expected = ordered[2] if aggregate == "median" else ordered[1:].mean(0)
        assert np.frombuffer(values, "f4") == pytest.approx(expected, abs=1e-6)


@given(st.lists(st.integers(1, 10**10), min_size=1, max_size=9), st.floats(0.01, 1))
def test_capped_shares_add_up_and_keep_their_proportions_below_the_cap(sizes, cap):
    found, cap = shares(dict(enumerate(sizes)), cap), max(cap, 1 / len(sizes))
    assert sum(found.values()) == pytest.approx(1)
    assert max(found.values()) <= cap
    rates = [share / sizes[key] for key, share in found.items() if share < cap * (1 - 1e-6)]
    assert rates == pytest.approx(rates[:1] * len(rates), rel=1e-5)
