"""Real numbers as wide fixed point, so that they add exactly and in any order.

A number is 512 bits in two's complement, 256 of them after the point. Each 32-bit limb has a
64-bit word to itself, which leaves room for the carries of 2^31 additions.
"""

from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from fedstride.common.tensors.dtypes import Array

LIMBS = 16
LARGEST = 2.0**230
"""The bound on a site's number, under which a sum over sites cannot overflow."""
_ONE = 1 << 256
_MODULUS = 1 << 32 * LIMBS


def encode(values: Iterable[float | Fraction]) -> Array:
    """A row of limbs for each finite value."""
    scaled = (round(Fraction(value) * _ONE) % _MODULUS for value in values)
    data = b"".join(number.to_bytes(4 * LIMBS, "little") for number in scaled)
    return np.frombuffer(data, "<u4").astype(np.int64).reshape(-1, LIMBS)


def decode(words: Array) -> list[Fraction]:
    """The value of each row of limbs, which may be a sum of encoded rows."""
    values = []
    for limbs in words.reshape(-1, LIMBS).tolist():
        number = sum(limb << 32 * place for place, limb in enumerate(limbs))
        values.append(Fraction((number + _MODULUS // 2) % _MODULUS - _MODULUS // 2, _ONE))
    return values


def decode_floats(words: Array) -> Array:
    return np.array([float(value) for value in decode(words)])
