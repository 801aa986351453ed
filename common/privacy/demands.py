"""The threshold that a site's demand asks of a secure sum, as the site and coordinator compute it.

Of n peers, h count for the site, and it takes the other n - h to be the coordinator's. Those hold
n - h shares already, so a threshold of n - h + m leaves m to come from peers that count. Each of
these reveals only for a list of survivors that it is in, so no sum opens over fewer than m of them.

Under pins, m is also over 2h/3 (Bonawitz et al. 2017). Two lists of survivors then have over h/3
signers in common, so even if a third of the h collude, an honest site would have had to sign both.
"""

from collections.abc import Sequence

from fedstride.proto import federation_pb2 as pb

LEAST_SHARE = 2**-16
"""Of the peers' total weight. Below it, rounding may leave too little of an update to hide any."""


def fewest(demand: pb.Demand) -> int:
    return max(2, demand.min_peers)


def pinned(peers: Sequence[pb.Peer], demand: pb.Demand) -> list[pb.Peer]:
    """The peers that the site has pinned, itself among them. All of them if it pins nothing."""
    keys = set(demand.pins)
    return [peer for peer in peers if not keys or peer.keys.signer in keys]


def counted(peers: Sequence[pb.Peer], demand: pb.Demand) -> int:
    """How many peers are pinned, and weigh enough."""
    least = LEAST_SHARE * sum(peer.examples for peer in peers)
    return sum(peer.examples >= least for peer in pinned(peers, demand))


def least_threshold(peers: Sequence[pb.Peer], demand: pb.Demand) -> int:
    """The lowest threshold that meets the demand. It exceeds the number of peers if none does."""
    if not (demand.pins or demand.min_peers):
        return 0
    count = counted(peers, demand)
    return len(peers) - count + max(fewest(demand), 2 * count // 3 + 1 if demand.pins else 0)
