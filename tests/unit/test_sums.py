"""Named sums in fixed point under masks, and in the spool."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedstride.common.job.schema import Privacy
from fedstride.common.privacy.fixed_point import FixedPoint
from fedstride.common.privacy.masks import Mask
from fedstride.common.storage.blobs import Blob
from fedstride.common.storage.partial_file import SpareFiles
from fedstride.common.tensors.packing import Packing, TensorSpec
from fedstride.common.tensors.sums import LARGEST, Sums
from fedstride.coordinator.aggregation.spool import Defect, SpoolWriter

PACKING, SUMS = Packing([TensorSpec(("w",), "float32", (1,), "trainable")]), Sums.of({"s": [3]})
NUMBERS = st.floats(-LARGEST, LARGEST) | st.sampled_from([1.0, -1.0, 3.0, 1e-15, -1e-15])


@given(st.lists(NUMBERS, min_size=6, max_size=6))
def test_a_masked_total_is_as_exact_as_float64_or_within_1e_19(tmp_path_factory, numbers):
    folder, fixed = tmp_path_factory.mktemp("sums"), FixedPoint(PACKING, Privacy())
    (start := folder / "start").write_bytes(bytes(4))
    pair, own, sites = os.urandom(32), os.urandom(32), np.reshape(numbers, (2, 3))
    for index, hiding in enumerate([[Mask(pair, 1), Mask(own, 1)], [Mask(pair, -1)]]):
        update = [bytes(4), sites[index].tobytes()]
        masked, bare = (b"".join(fixed.encode(start, update, 0.5, x, SUMS)) for x in (hiding, []))
        assert (np.frombuffer(masked[4:], "u8") != np.frombuffer(bare[4:], "u8")).all()
        (folder / str(index)).write_bytes(masked)
    total = fixed.decode_sums([folder / "0", folder / "1"], [Mask(own, -1)], SUMS)
    assert total == pytest.approx(sites[0] / 2 + sites[1] / 2, rel=1e-15, abs=1e-19)


@pytest.mark.parametrize(
    ("numbers", "why"), [([1, np.inf, 3], "the sum s holds NaN"), ([1, 2], "it has a chunk of 20")]
)
def test_the_spool_rejects_sums_that_are_not_finite_or_of_the_wrong_size(tmp_path, numbers, why):
    (tmp_path / "start").write_bytes(bytes(4))
    writer = SpoolWriter(tmp_path / "0", PACKING, tmp_path / "start", None, SpareFiles(), SUMS)
    data = bytes(4) + np.float64(numbers).tobytes()
    with pytest.raises(Defect, match=why):
        writer.add(data)
        writer.close(len(data), Blob.of([data]).digest)
