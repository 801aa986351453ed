"""Packed bytes as numbers that are safe to sum, and back.

The sums are numpy's, which give the same bits on every processor and at every thread count.
torch is imported only for dtypes that numpy lacks, so that light commands stay quick.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedstride.common.storage.blobs import Bytes

Array: TypeAlias = NDArray[Any]

_NARROW = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")


def is_floating(dtype: str) -> bool:
    return "float" in dtype or dtype == "complex64"


def widen(data: Bytes, dtype: str) -> Array:
    """Floats as float32 or wider, complex numbers as pairs, the rest as they are. Read only."""
    if dtype == "bfloat16":  # the upper half of a float32
        return np.left_shift(np.frombuffer(data, np.uint16), 16, dtype=np.uint32).view(np.float32)
    if dtype in _NARROW:
        import torch

        return torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype)).float().numpy()
    return np.frombuffer(data, "float32" if dtype == "complex64" else dtype)


def narrow(values: Array, dtype: str) -> memoryview:
    """The inverse of `widen`, rounding to nearest."""
    if dtype in _NARROW:
        import torch

        return torch.from_numpy(values).to(getattr(torch, dtype)).view(torch.uint8).numpy().data
    return values.view(np.uint8).data
