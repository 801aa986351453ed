"""Converts packed bytes to numbers that are safe to sum, and back.

The sums are numpy's, which give the same bits on every processor and at every thread count.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedstride.common.storage.blobs import Bytes

type Array = NDArray[Any]

_NARROW = "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"


def is_floating(dtype: str) -> bool:
    return "float" in dtype or dtype == "complex64"


def widen(data: Bytes, dtype: str) -> Array:
    """Floats as float32 or wider, complex numbers as pairs, the rest as they are. Read only."""
    if dtype == "bfloat16":  # the upper half of a float32; a shift is twice as fast as a cast
        return np.left_shift(np.frombuffer(data, np.uint16), 16, dtype=np.uint32).view(np.float32)
    if dtype in _NARROW:
        return _all_values(dtype).take(np.frombuffer(data, f"u{_numpy_type(dtype).itemsize}"))
    return np.frombuffer(data, "float32" if dtype == "complex64" else dtype)


@np.errstate(all="ignore")
def narrow(values: Array, dtype: str) -> memoryview:
    """The inverse of `widen`. It rounds to the nearest float32, and from there as torch does."""
    if dtype == "float8_e4m3fn":  # it has no infinity, and overflow would give NaN
        values = values.clip(-448, 448)
    if dtype in _NARROW:
        values = values.astype(np.float32, copy=False).astype(_numpy_type(dtype))
    return values.view(np.uint8).data


def _numpy_type(dtype: str) -> np.dtype[Any]:
    import ml_dtypes  # noqa: F401  # teaches numpy the names; too slow for every start

    return np.dtype(dtype)


@cache
@np.errstate(all="ignore")
def _all_values(dtype: str) -> Array:
    """The value of each bit pattern. Looking one up is faster than a cast."""
    size = _numpy_type(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(_numpy_type(dtype)).astype(np.float32)
