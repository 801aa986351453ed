"""Shamir's sharing of 32-byte secrets: any `threshold` shares give one back, and fewer nothing."""

import math
import secrets
from collections.abc import Iterable, Mapping
from functools import lru_cache

PRIME = 2**256 + 297  # the first above every secret
SHARE_BYTES = 33


def split(secret: bytes, threshold: int, holders: Iterable[int]) -> dict[int, bytes]:
    """Give each holder, numbered from 0, its share: a polynomial's value at its number + 1."""
    coefficients = [secrets.randbelow(PRIME) for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(secret, "big"))
    shares = {}
    for holder in holders:
        value = 0
        for coefficient in coefficients:
            value = (value * (holder + 1) + coefficient) % PRIME
        shares[holder] = value.to_bytes(SHARE_BYTES, "big")
    return shares


def combine(shares: Mapping[int, bytes]) -> bytes:
    """Recover a secret. Too few or wrong shares give a wrong one, so check the result."""
    pairs = zip(_weights(tuple(shares)), shares.values(), strict=True)
    secret = sum(weight * int.from_bytes(share, "big") for weight, share in pairs) % PRIME
    return secret.to_bytes(SHARE_BYTES, "big")[1:]


@lru_cache(maxsize=1)  # every secret of a round has the same holders
def _weights(holders: tuple[int, ...]) -> list[int]:
    """Lagrange's weights for the value at 0."""
    return [
        math.prod(other + 1 for other in holders if other != holder)
        * pow(math.prod(other - holder for other in holders if other != holder), -1, PRIME)
        % PRIME
        for holder in holders
    ]
