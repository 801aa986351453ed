import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedstride.common.job.schema import Job
from fedstride.common.storage.blobs import CHUNK
from fedstride.common.tensors.deltas import shares
from fedstride.common.tensors.packing import Packing, TensorSpec
from fedstride.common.tensors.sums import Sums
from fedstride.coordinator.aggregation.aggregator import Contribution, Mean, Updates
from fedstride.coordinator.aggregation.next_global import aggregator_for


@pytest.fixture(scope="module")
def combine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spool")

    def combine(dtype, start, *updates):
        paths = [folder / str(index) for index in range(1 + len(updates))]
        for path, values in zip(paths, [start, *(values for values, _ in updates)], strict=True):
            tensor = torch.tensor(values, dtype=getattr(torch, dtype))
            path.write_bytes(tensor.view(torch.uint8).numpy().tobytes())
        packing = Packing([TensorSpec(("x",), dtype, (len(start),), "buffer")])
        sizes = shares(dict(enumerate(examples for _, examples in updates)), None).values()
        updates = Updates(packing, paths[0], list(map(Contribution, paths[1:], sizes, strict=True)))
        result = b"".join(Mean(None, updates).blocks())
        return torch.frombuffer(bytearray(result), dtype=getattr(torch, dtype)).tolist()

    return combine


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_floats_take_the_weighted_mean(combine, dtype):
    assert combine(dtype, [0, 8, 5], ([4, 0, 5], 1), ([8, -4, 5], 3)) == [7, -3, 5]


def test_integers_and_flags_take_the_maximum(combine):
    assert combine("int64", [9, 0], ([1, 2**62 + 1], 1), ([2, -1], 9)) == [2, 2**62 + 1]
    assert combine("bool", [0, 0, 1], ([1, 0, 0], 1), ([0, 0, 0], 9)) == [True, False, False]


def test_bf16_is_summed_in_float32(combine):
    # In bf16, a running sum of 1/512ths would stick at 0.5.
    assert combine("bfloat16", [0], *[([1], 1)] * 512) == [1]


def test_an_infinity_stays_until_every_site_replaces_it(combine):
    inf = float("inf")
    assert combine("float32", [inf, inf, 1], ([2, inf, 1], 1), ([4, 4, 3], 1)) == [3, inf, 2]


def test_moves_that_overflow_still_give_the_mean(combine):
    top = 2.0**127
    assert combine("float32", [-top], ([top], 1), ([top], 1)) == [top]


def test_blocks_join_up(combine):
    ramp = np.arange(CHUNK // 4 * 2 + 5.0)
    assert combine("float32", ramp * 0, (ramp, 1), (3 * ramp, 1)) == (2 * ramp).tolist()


@given(st.lists(st.floats(width=32), min_size=1), st.lists(st.integers(1, 10**10), min_size=1))
def test_what_no_site_changed_is_unchanged(combine, values, sizes):
    assert repr(combine("float32", values, *[(values, size) for size in sizes])) == repr(values)


def test_a_robust_aggregate_bounds_each_sketch_and_ignores_the_sites_sizes(tmp_path):
    # The lengths are 1/4, 1/2 and the root of 2, so the last is shrunk to 1/2.
    sketches, paths = [[0.25, 0], [0, 0.5], [-1, -1]], [tmp_path / name for name in "abc"]
    for path, sketch in zip(paths, sketches, strict=True):
        path.write_bytes(np.float32(0).tobytes() + np.float16(sketch).tobytes())
    packing = Packing([TensorSpec(("x",), "float32", (1,), "trainable")])
    contributions = list(map(Contribution, paths, [0.01, 0.01, 0.98], strict=True))
    job = Job(task="task.py:T", rounds=1, workers={"count": 3}, algorithm={"aggregate": "median"})
    median = aggregator_for(job, Updates(packing, paths[0], contributions))
    found = median.add_sums(Sums.of({"sketch": [2]}, coarse=["sketch"]))
    assert found == pytest.approx((np.array([0.25, 0.5]) - 0.5**1.5) / 3)
