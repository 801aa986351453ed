"""The keys and masks of secure aggregation: X25519, HKDF-SHA256 and AES-256 in counter mode."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedstride.common.tensors.dtypes import Array
from fedstride.proto import federation_pb2 as pb

OPENED = "it has helped to open this round's sum over other workers"
KEY_BYTES = 32
_STRETCH = 1 << 17  # bytes at a time, so that the stream is still in the cache when it is added
_ZEROS = memoryview(bytes(_STRETCH))


class Mask(NamedTuple):
    key: bytes
    sign: int


def public(secret: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def commitment(seed: bytes) -> bytes:
    return hashlib.sha256(b"fedstride seed" + seed).digest()


def weight(report: pb.Update) -> int:
    """The examples behind what a report masks: its update, or else its tally."""
    return report.examples or report.test_examples


def context_of(peers: pb.Peers) -> bytes:
    """A hash of the peers. It enters every key, so workers shown different ones agree on none."""
    return hashlib.sha256(peers.SerializeToString(deterministic=True)).digest()


def agree(secret: bytes, theirs: bytes, context: bytes) -> bytes:
    """The same key at both ends. Raises ValueError if `theirs` is no public key."""
    ours = X25519PrivateKey.from_private_bytes(secret)
    shared = ours.exchange(X25519PublicKey.from_public_bytes(theirs))
    return HKDF(SHA256(), KEY_BYTES, None, context).derive(shared)


def pair_masks(index: int, secret: bytes, others: Iterable[pb.Peer], context: bytes) -> list[Mask]:
    """A mask for each other worker. Of each pair, one adds it and the other subtracts it."""
    return [
        Mask(agree(secret, other.keys.mask, context), 1 if index < other.index else -1)
        for other in others
        if other.index != index
    ]


def apply(masks: Iterable[Mask], offset: int, words: Array) -> None:
    """Adds each mask to the unsigned `words` that start at this `offset`. They wrap around."""
    buffer = bytearray(_STRETCH + 15)  # update_into wants room for one more cipher block
    stream, counter = np.frombuffer(buffer, np.uint8, _STRETCH), (offset << 64).to_bytes(16, "big")
    ciphers = [
        (Cipher(algorithms.AES256(key), modes.CTR(counter)).encryptor(), sign)
        for key, sign in masks
    ]
    for start in range(0, words.nbytes, _STRETCH):
        part = words.view(np.uint8)[start : start + _STRETCH].view(words.dtype)
        mask = stream[: part.nbytes].view(words.dtype)
        for cipher, sign in ciphers:
            cipher.update_into(_ZEROS[: part.nbytes], buffer)
            (np.add if sign > 0 else np.subtract)(part, mask, out=part)
