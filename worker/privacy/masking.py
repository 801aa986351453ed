"""A worker's side of one attempt at secure aggregation (Bonawitz et al. 2017). No I/O.

Its secrets live in memory alone, so a worker that restarts has simply dropped out.
"""

import os
from collections.abc import Collection, Mapping

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedstride.common.privacy import masks, shamir
from fedstride.common.privacy.masks import KEY_BYTES, Mask
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.privacy.peers import PeerChecks


class Unsafe(Exception):
    """Why the worker will not do as the coordinator asks."""


class Masker:
    """Call `share`, `masks`, perhaps `confirm`, and `reveal`. Each can be asked the same again."""

    def __init__(
        self,
        index: int,
        examples: int,
        checks: PeerChecks | None = None,
        view: pb.View | None = None,
    ) -> None:
        self._index, self._checks = index, checks or PeerChecks()
        self._sealing, self._masking, self._seed = (os.urandom(KEY_BYTES) for _ in range(3))
        keys = pb.Keys(
            sealing=masks.public(self._sealing),
            mask=masks.public(self._masking),
            commitment=masks.commitment(self._seed),
        )
        self._own = pb.Peer(index=index, examples=examples, keys=keys)
        self._checks.announce(self._own, view)
        self.keys = self._own.keys
        self.peers: pb.Peers | None = None
        self._sealed = pb.Shares()
        self._held: dict[int, bytes] = {}
        """For each peer, its share of the seed and then of the masking key."""
        self._inbox: pb.Shares | None = None
        self._survivors: set[int] | None = None

    def share(self, peers: pb.Peers) -> pb.Shares:
        """Each peer's share of both secrets, sealed for that peer."""
        if self.peers is not None:
            _require(peers == self.peers, "it was shown two lists of peers")
            return self._sealed
        own, indices = self._own, [peer.index for peer in peers.peers]
        _require(own in peers.peers and len(set(indices)) == len(indices), "its peers are wrong")
        # At half or less, two groups could each be asked for one kind of share.
        _require(peers.threshold > max(1, len(indices) // 2), "the threshold is too low")
        _require(all(peer.examples for peer in peers.peers), "one of its peers has no weight")
        self._enough(indices, peers)
        if defect := self._checks.peers_defect(peers, own):
            raise Unsafe(defect)
        seeds, keys = (
            shamir.split(secret, peers.threshold, indices) for secret in (self._seed, self._masking)
        )
        self._context = masks.context_of(peers)
        self._ciphers = {peer.index: self._cipher(peer) for peer in peers.peers}
        for index, cipher in self._ciphers.items():
            both = seeds[index] + keys[index]
            self._sealed.shares[index] = cipher.encrypt(_nonce(self._index), both, None)
        self.peers = peers
        return self._sealed

    def masks(self, inbox: pb.Shares) -> list[Mask]:
        """This worker's masks. `inbox` has what each peer that is still there sealed for it."""
        _require(self.peers is not None, "it has shared no keys")
        _require(self._inbox in (None, inbox), "it was shown two sets of shares")
        assert self.peers is not None
        _require({self._index} <= set(inbox.shares) <= set(self._ciphers), "its shares are wrong")
        self._enough(inbox.shares, self.peers)
        try:
            self._held = {
                index: self._ciphers[index].decrypt(_nonce(index), sealed, None)
                for index, sealed in inbox.shares.items()
            }
        except InvalidTag:
            raise Unsafe("a peer's share is damaged") from None
        self._inbox = inbox
        others = (peer for peer in self.peers.peers if peer.index in self._held)
        try:
            pairs = masks.pair_masks(self._index, self._masking, others, self._context)
        except ValueError:
            raise Unsafe("a peer's key is no key") from None
        return [Mask(self._seed, 1), *pairs]

    def confirm(self, survivors: set[int]) -> pb.Shares:
        """This worker's signature on the survivors, who are then the only ones it reveals for."""
        signature = self._checks.confirm(self._settle(survivors), survivors)
        return pb.Shares(shares={self._index: signature})

    def reveal(self, survivors: set[int], signatures: Mapping[int, bytes] = {}) -> pb.Shares:
        """A share of each survivor's seed, and of each dropout's masking key. Never both."""
        if defect := self._checks.survivors_defect(self._settle(survivors), survivors, signatures):
            raise Unsafe(defect)
        half = shamir.SHARE_BYTES
        return pb.Shares(
            shares={
                index: both[:half] if index in survivors else both[half:]
                for index, both in self._held.items()
            }
        )

    def signers(self, indices: Collection[int]) -> bytes:
        """The signing keys of these peers. Unlike an index, a key cannot be given to another."""
        peers = self.peers.peers if self.peers else ()
        return b"".join(sorted(peer.keys.signer for peer in peers if peer.index in indices))

    def _settle(self, survivors: set[int]) -> pb.Peers:
        """Accept one set of survivors for good, and return the peers."""
        _require(self._survivors in (None, survivors), "it was shown two sets of survivors")
        _require({self._index} <= survivors <= self._held.keys(), "the survivors are wrong")
        assert self.peers is not None
        self._enough(survivors, self.peers)
        self._survivors = survivors
        return self.peers

    def _cipher(self, peer: pb.Peer) -> AESGCM:
        try:
            return AESGCM(masks.agree(self._sealing, peer.keys.sealing, self._context))
        except ValueError:
            raise Unsafe("a peer's key is no key") from None

    def _enough(self, workers: Collection[int], peers: pb.Peers) -> None:
        _require(len(workers) >= peers.threshold, "too few workers are left")


def _nonce(sender: int) -> bytes:
    """The sender's index, which is enough: a pair's key seals one message each way."""
    return sender.to_bytes(12, "big")


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise Unsafe(otherwise)
