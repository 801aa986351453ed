import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedstride import partition
from fedstride.common.errors import FedstrideError

LABELS = np.arange(6000) % 10
SPLITS = {
    "iid": partition.iid,
    "dirichlet": lambda labels, sites, seed: partition.dirichlet(labels, sites, 0.3, seed=seed),
    "shards": partition.shards,
    "by_key": partition.by_key,
}


@pytest.mark.parametrize("name", SPLITS)
@given(st.integers(1, 7), st.integers(0, 2**63 - 1))
def test_each_row_goes_to_one_site_and_the_seed_decides_which(name, sites, seed):
    first, again = (SPLITS[name](LABELS[:300], sites, seed=seed) for _ in range(2))
    assert len(first) == sites
    assert sorted(np.concatenate(first)) == list(range(300))
    assert all(map(np.array_equal, first, again, strict=True))


@pytest.mark.parametrize("name", SPLITS)
def test_another_seed_gives_another_split(name):
    assert not np.array_equal(*(SPLITS[name](LABELS, 5, seed=seed)[0] for seed in (0, 1)))


def test_iid_parts_are_equal():
    assert [len(rows) for rows in partition.iid(10, 4)] == [3, 3, 2, 2]


@pytest.mark.parametrize("alpha", [1e-6, 0.1, 1, 100])
def test_dirichlet_shares_have_the_spread_of_that_distribution(alpha):
    # Two draws from a class meet at one of k sites with chance (alpha + 1) / (k * alpha + 1).
    labels = np.arange(100_000) % 200
    counts = np.stack(
        [np.bincount(labels[r], minlength=200) for r in partition.dirichlet(labels, 5, alpha)]
    )
    meeting = (counts * (counts - 1)).sum(0).mean() / (500 * 499)
    assert meeting == pytest.approx((alpha + 1) / (5 * alpha + 1), rel=0.06)


def test_a_site_has_at_most_as_many_labels_as_shards():
    sites = partition.shards(torch.from_numpy(LABELS), 10, 2)
    assert {len(rows) for rows in sites} == {600}
    assert max(len(set(LABELS[rows])) for rows in sites) == 2


def test_keys_stay_together():
    keys = ["b", "a", "c", "a", "a", "b"]
    assert [rows.tolist() for rows in partition.by_key(keys)] == [[1, 3, 4], [0, 5], [2]]
    assert [rows.tolist() for rows in partition.by_key(keys, 2)] == [[1, 3, 4], [0, 2, 5]]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (lambda: partition.iid(5, 0), "1 or more sites"),
        (lambda: partition.dirichlet(LABELS, 2, 0), "alpha above 0"),
        (lambda: partition.dirichlet(np.eye(3), 2, 1), r"not shape \[3, 3\]"),
        (lambda: partition.shards([0, 1, 2], 2), "3 examples cannot give 2 sites"),
        (lambda: partition.by_key([1, 1, 2], 3), "2 different keys"),
    ],
)
def test_an_impossible_split_says_why(split, message):
    with pytest.raises(FedstrideError, match=message):
        split()
