"""Narrow floats convert as torch converts them to and from float32, without torch."""

import numpy as np
import pytest
import torch

from fedstride.common.tensors.dtypes import narrow, widen

NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
# Every sign, exponent and upper mantissa, with lower bits on and beside each dtype's ties.
LOWER = np.array([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "u4")
FLOATS = ((np.arange(1 << 16, dtype="u4") << 16)[:, None] | LOWER).ravel().view("f4")


@pytest.mark.parametrize("dtype", NARROW)
def test_every_bit_pattern_widens_to_torchs_value(dtype):
    size = getattr(torch, dtype).itemsize
    data = bytearray(np.arange(256**size, dtype=f"u{size}").tobytes())
    expected = torch.frombuffer(data, dtype=getattr(torch, dtype)).float().numpy()
    np.testing.assert_array_equal(widen(data, dtype), expected)


@pytest.mark.parametrize("wide", ["f4", "f8"])
@pytest.mark.parametrize("dtype", NARROW)
def test_rounding_and_overflow_give_torchs_bytes(dtype, wide):
    values = FLOATS[~np.isnan(FLOATS)].astype(wide) * (1 + 2**-40)
    expected = torch.from_numpy(values).float().to(getattr(torch, dtype)).view(torch.uint8)
    assert bytes(narrow(values, dtype)) == expected.numpy().tobytes()


@pytest.mark.parametrize("dtype", NARROW)
def test_a_nan_stays_a_nan(dtype):
    assert np.isnan(widen(narrow(FLOATS[np.isnan(FLOATS)], dtype), dtype)).all()
