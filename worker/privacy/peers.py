"""What a site signs in a secure sum, and what it checks of its peers. No I/O.

With pins, this is the actively secure variant of Bonawitz et al. (2017). Each check returns why the
site refuses, or None. The coordinator is told the reason, so it names peers by their indices.
"""

import copy
from collections.abc import Collection, Mapping

from fedstride.common.errors import FedstrideError
from fedstride.common.privacy import demands, masks
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.privacy.policy import NO_POLICY, SitePolicy
from fedstride.worker.privacy.signing import SigningKey, is_signed

_PARTS = {
    "round": "another round",
    "task": "another task",
    "job": "another job",
    "model": "another model",
    "fixed": "other frozen or initial personal tensors",
    "algorithm": "other tensors, arrays or numbers of the algorithm",
    "request": "another request, or other bins",
}


class PeerChecks:
    def __init__(self, key: SigningKey | None = None, policy: SitePolicy = NO_POLICY) -> None:
        self._key, self.signs, self.pins = key, bool(key), bool(policy.pins)
        self.demand = pb.Demand(min_peers=policy.min_peers)
        if not policy.pins:
            return
        if not key:
            raise FedstrideError(
                "A site that pins its peers needs a key of its own. Run `fedstride key` with this "
                "site's --state, and give the line that it prints to the other owners."
            )
        self.demand.pins.extend(sorted(policy.pins | {key.public}))
        if (count := len(self.demand.pins)) < (fewest := demands.fewest(self.demand)):
            raise FedstrideError(
                f"This site joins only sums of {fewest} or more pinned sites, and its file of "
                f"peers makes {count}, itself included. Add the other sites' keys."
            )

    def announce(self, own: pb.Peer, view: pb.View | None) -> None:
        """Add the site's view to its keys, and sign them with its index and weight."""
        if self._key:
            own.keys.MergeFrom(pb.Keys(view=view, signer=self._key.public, pins=self.pins))
            own.keys.signature = self._key.sign(_announcement(own))

    def peers_defect(self, listed: pb.Peers, own: pb.Peer) -> str | None:
        """Check the list of peers, before any secret is shared among them."""
        if self._confirms(listed) and (defect := _signers_defect(listed)):
            return defect
        peers, demand = listed.peers, self.demand
        pinned = demands.pinned(peers, demand)
        for peer in pinned if self.pins else ():
            for part, other in _PARTS.items():
                if getattr(peer.keys.view, part) != getattr(own.keys.view, part):
                    return f"it and the site of index {peer.index} were each given {other}"
        least, fewest = demands.least_threshold(peers, demand), demands.fewest(demand)
        if least <= listed.threshold:
            return None
        wanted = f"its owner requires {fewest} {'pinned ' * self.pins}sites in a sum"
        if len(pinned) < fewest:
            return f"{wanted}, and this one has {len(pinned)}"
        if (count := demands.counted(peers, demand)) < fewest:
            return f"{wanted}, and beside the weights claimed only {count} would count"
        return f"{wanted}, which takes a threshold of {least} here, not {listed.threshold}"

    def confirm(self, listed: pb.Peers, survivors: Collection[int]) -> bytes:
        """The site's signature on the survivors. It must give only one for a list of peers."""
        return self._key.sign(_confirmation(listed, survivors)) if self._key else b""

    def survivors_defect(
        self, listed: pb.Peers, survivors: Collection[int], signatures: Mapping[int, bytes]
    ) -> str | None:
        """Check that a threshold of the survivors were told of the same survivors."""
        if not self._confirms(listed):
            return None
        message = _confirmation(listed, survivors)
        # One with no key cannot sign. The threshold allows for it, as for any that is not pinned.
        count = sum(
            not peer.keys.signer
            or is_signed(peer.keys.signer, signatures.get(peer.index, b""), message)
            for peer in listed.peers
            if peer.index in survivors
        )
        if count < listed.threshold:
            return f"its list of survivors is confirmed by {count} sites, not {listed.threshold}"
        return None

    def _confirms(self, listed: pb.Peers) -> bool:
        """Whether it checks signatures: if any peer pins, since it holds that peer's shares."""
        return self.signs and any(peer.keys.pins for peer in listed.peers)


def _signers_defect(listed: pb.Peers) -> str | None:
    indices: dict[bytes, int] = {}
    for peer in listed.peers:
        if not (signer := peer.keys.signer):
            continue
        if not is_signed(signer, peer.keys.signature, _announcement(peer)):
            return f"the site of index {peer.index} did not sign the keys and weight shown for it"
        if (first := indices.setdefault(signer, peer.index)) != peer.index:
            return f"the sites of indices {first} and {peer.index} have the same signing key"
    return None


def _announcement(peer: pb.Peer) -> bytes:
    unsigned = copy.copy(peer)
    unsigned.keys.ClearField("signature")
    return b"fedstride announcement " + unsigned.SerializeToString(deterministic=True)


def _confirmation(listed: pb.Peers, survivors: Collection[int]) -> bytes:
    """It holds the peers' keys, which are new in each attempt, so it cannot be replayed."""
    return b"fedstride survivors " + masks.context_of(listed) + str(sorted(survivors)).encode()
